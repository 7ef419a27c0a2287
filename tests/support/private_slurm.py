"""A real two-node SLURM cluster. Each host is a network namespace with no link to the machine's network.

It has its own configuration, munge key and daemons, so it never contacts a cluster that the machine belongs to.
"""

import os
import shlex
import stat
import subprocess
from contextlib import ExitStack, contextmanager

from support.commands import wait_until

HOST_ADDRESSES = {"login": "10.99.0.100", "host1": "10.99.0.1", "host2": "10.99.0.2"}
# As on many clusters, the node names differ from the host names.
SLURM_CONF_TEMPLATE = """\
ClusterName=private
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket={root}/munge.socket,cred_expire=5
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/controller.pid
SlurmdPidFile={root}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
ReturnToService=2
GresTypes=gpu
NodeName=node[1-2] NodeHostname=host[1-2] NodeAddr=10.99.0.[1-2] CPUs=8 RealMemory=8000 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES PriorityTier=1 GraceTime=60
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
# Sets the host name to $1, mounts $2 as /etc/hosts, and executes the remaining arguments.
ENTER_HOST_SCRIPT = 'hostname "$1" && mount --bind "$2" /etc/hosts && shift 2 && exec "$@"'


class Cluster:
    def __init__(self, root):
        self.root = root
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH"))}
        self.environment = inherited | {"SLURM_CONF": str(root / "slurm.conf")}

    def get_namespace(self, host):
        return f"bertmill-{os.getpid()}-{host}"

    def build_host_command(self, host, *command):
        """Return the argument list that runs `command` on `host`."""
        # `ip netns exec` would hide the cgroup mount from slurmd.
        prefix = ["nsenter", f"--net=/run/netns/{self.get_namespace(host)}", "unshare", "--uts", "--mount"]
        return [*prefix, "sh", "-c", ENTER_HOST_SCRIPT, "sh", host, str(self.root / "hosts"), *map(str, command)]

    def run_command(self, *command, check=True, env=None, **options):
        """Run `command` on the login host, and return the completed process."""
        arguments = self.build_host_command("login", *command)
        environment = self.environment | (env or {})
        process = subprocess.run(arguments, env=environment, capture_output=True, text=True, timeout=200, **options)
        assert not check or process.returncode == 0, process.stderr
        return process

    def run_in_terminal(self, *command, **options):
        """Like `run_command`, but in a pseudo-terminal, without which srun ignores --pty."""
        # An open pipe keeps `script` from sending end-of-file to the terminal.
        read_descriptor, write_descriptor = os.pipe()
        with open(read_descriptor) as stdin, open(write_descriptor, "w"):  # noqa: PTH123
            arguments = ["--quiet", "--return", "--command", shlex.join(map(str, command)), os.devnull]
            process = self.run_command("script", *arguments, check=False, stdin=stdin, **options)
        assert process.returncode == 0, process.stdout
        return process

    def get_job_fields(self, job_id):
        fields = self.run_command("scontrol", "show", "job", job_id).stdout.split()
        return dict(field.split("=", 1) for field in fields if "=" in field)

    def list_job_ids(self):
        return self.run_command("squeue", "--noheader", "--format=%i").stdout.split()

    def wait_for_empty_queue(self, timeout=240):
        wait_until(lambda: not self.list_job_ids(), timeout, 1)


@contextmanager
def start_private_cluster(root):
    """Yield a running `Cluster` whose files are in the directory `root`, and stop it afterward."""
    cluster = Cluster(root)
    with ExitStack() as cleanup:
        _create_network(cluster, cleanup)
        _write_configuration(root)

        def start_daemon(name, command):
            log_file = cleanup.enter_context((root / f"{name}.log").open("w"))
            daemon = subprocess.Popen(command, env=cluster.environment, stdout=log_file, stderr=log_file)
            cleanup.callback(daemon.wait, 30)
            cleanup.callback(daemon.terminate)

        def has_two_idle_nodes():
            sinfo = cluster.run_command("sinfo", "-h", "-p", "main", "-t", "idle", "-o", "%D", check=False)
            return sinfo.stdout == "2\n"

        munge_suffixes = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
        munge_options = [f"--{option}={root}/munge.{suffix}" for option, suffix in munge_suffixes.items()]
        start_daemon("munge", ["munged", "--foreground", "--force", *munge_options])
        wait_until((root / "munge.socket").exists, 20)
        start_daemon("controller", cluster.build_host_command("login", "slurmctld", "-D", "-c"))
        for host, node in {"host1": "node1", "host2": "node2"}.items():
            start_daemon(node, cluster.build_host_command(host, "slurmd", "-D", "-N", node))
        wait_until(has_two_idle_nodes, 30)
        yield cluster


def _write_configuration(root):
    host_lines = [f"{address} {host}\n" for host, address in HOST_ADDRESSES.items()]
    (root / "hosts").write_text("127.0.0.1 localhost\n" + "".join(host_lines))
    (root / "slurm.conf").write_text(SLURM_CONF_TEMPLATE.format(root=root))
    (root / "gres.conf").write_text(f"Name=gpu File={root}/gpu[0-1]\n")
    # slurmd requires a device file for each GPU, and copies of /dev/null suffice.
    null_device = os.stat(os.devnull).st_rdev  # noqa: PTH116
    for gpu_index in range(2):
        os.mknod(root / f"gpu{gpu_index}", stat.S_IFCHR | 0o666, null_device)
    subprocess.run(["mungekey", "--create", f"--keyfile={root}/munge.key"], check=True)


def _create_network(cluster, cleanup):
    """Create a namespace for each host, and connect the nodes to a bridge on the login host with veth pairs."""

    def run_ip_command(host, arguments):
        subprocess.run(["ip", "-n", cluster.get_namespace(host), *arguments.split()], check=True)

    for host, address in HOST_ADDRESSES.items():
        subprocess.run(["ip", "netns", "add", cluster.get_namespace(host)], check=True)
        cleanup.callback(subprocess.run, ["ip", "netns", "delete", cluster.get_namespace(host)])
        if host == "login":
            run_ip_command(host, "link add net type bridge")
        else:
            run_ip_command(host, f"link add net type veth peer name {host} netns {cluster.get_namespace('login')}")
            run_ip_command("login", f"link set {host} master net up")
        for arguments in (f"address add {address}/24 dev net", "link set net up", "link set lo up"):
            run_ip_command(host, arguments)
