"""The start-up work that takes a new process about ten seconds. The fork server of processes.py does it once."""

import atexit
import gc
import os
from importlib import import_module

from bertmill.config.loading import load_configs
from bertmill.runtime.imports import install_import_hook

MODULE_NAMES = [
    "bertmill.cli.commands",
    "bertmill.finetune.stage",
    "bertmill.pretrain.export",
    "bertmill.pretrain.stage",
    "bertmill.training.deepspeed_engine",
    "pandas",  # pyarrow imports it on first use.
    "wandb",
]

os.environ["DS_ACCELERATOR"] = "cpu"
install_import_hook()
for module_name in MODULE_NAMES:
    import_module(module_name)
import_module("bertmill.training.deepspeed_patches").import_muon_uncompiled()
# This builds the schema and the validators, and merges the config groups that most tests use.
load_configs(["model=bert_tiny"])

gc.freeze()
# Otherwise, triton reports the frozen objects as leaked.
atexit.register(gc.unfreeze)
