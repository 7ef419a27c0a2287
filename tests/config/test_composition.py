import pytest
from hydra import compose
from omegaconf import OmegaConf

from bertmill.config.composition import compose_node
from bertmill.config.defaults import get_defaults_version
from bertmill.config.sources import initialize_hydra


@pytest.mark.parametrize("defaults_version", [0, get_defaults_version()])
@pytest.mark.parametrize(
    "overrides",
    [
        ["model.layers=3", "model=bert_tiny", "seed=1", "seed=2", "corpus.path=['/a','/b']", "optim.lr=null"],
        ["pipeline@_global_=demo", "workdir='/elsewhere'", "task=tag"],
    ],
    ids=["groups", "recipe"],
)
def test_compose_node_matches_hydra_and_returns_independent_nodes(overrides, defaults_version):
    with initialize_hydra(defaults_version):
        expected_config = OmegaConf.to_object(compose("config", overrides))
        modified_node = compose_node(overrides, defaults_version)
        modified_node.train.batch_size = 999
        modified_node.corpus.weights.append(2.0)
        assert OmegaConf.to_object(compose_node(overrides, defaults_version)) == expected_config
