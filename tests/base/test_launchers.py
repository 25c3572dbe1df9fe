import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common.base.errors import UserError
from common.base.hardware import device_for
from common.base.launchers import Launch, detect_launch, first_host

SBATCH = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_JOB_NODELIST": "gpu[03-04]"}
SRUN = SBATCH | {"SLURM_STEP_ID": "0", "SLURM_PROCID": "5", "SLURM_LOCALID": "1", "SLURM_STEP_TASKS_PER_NODE": "4(x2)"}
MPI = {f"OMPI_COMM_WORLD_{name}": value for name, value in {"RANK": "1", "SIZE": "2", "LOCAL_RANK": "1"}.items()}


@pytest.mark.parametrize(
    "env", [{}, SBATCH, SBATCH | {"SLURM_STEP_ID": "4294967290"}, SRUN | {"SLURM_PTY_PORT": "4000"}]
)
def test_plain_python_is_one_process_even_in_an_allocation(env):
    assert detect_launch(env) == Launch()


def test_srun():
    assert detect_launch(SRUN) == Launch("srun", 5, 8, 1, 4, "gpu03", 29507)


def test_mpirun_meets_on_loopback_only_if_all_ranks_are_local():
    assert detect_launch(MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}) == Launch("mpirun", 1, 2, 1, 2)
    assert detect_launch(MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}).address is None


def test_torchrun_wins_over_slurm():
    torchrun = {"RANK": "3", "WORLD_SIZE": "4", "TORCHELASTIC_RUN_ID": "x", "MASTER_ADDR": "a", "MASTER_PORT": "1"}
    launch = detect_launch(SRUN | torchrun | {"SLURM_RESTART_COUNT": "1"}, port=5)
    assert launch == Launch("torchrun", 3, 4, 0, 1, "a", 1, is_restart=True)


@pytest.mark.parametrize("env", [{"RANK": "x", "WORLD_SIZE": "2"}, {"RANK": "2", "WORLD_SIZE": "2"}])
def test_bad_variables(env):
    with pytest.raises(UserError):
        detect_launch(env)


names = st.from_regex(r"[a-z][a-z0-9-]{0,5}", fullmatch=True)


@given(names, st.from_regex(r"[0-9]{1,3}", fullmatch=True), st.sampled_from(["", "-99", ",7", "-20,31-40"]), names)
def test_first_host(prefix, first, more, other):
    assert first_host(f"{prefix}[{first}{more}]x[1-2],{other}[1,2]") == f"{prefix}{first}x1"
    assert first_host(f"{other},{prefix}[{first}{more}]") == other


def test_devices():
    crowded = Launch("torchrun", 3, 4, 3, 4)
    assert device_for("auto", crowded, 4, False) == torch.device("cuda", 3)
    assert device_for("auto", crowded, 0, False) == device_for("auto", crowded, 2, True) == torch.device("cpu")
    with pytest.raises(UserError, match=r"4 ranks but has 2 GPU.*--nproc_per_node=2"):
        device_for("auto", crowded, 2, False)
    with pytest.raises(UserError, match="sees no GPU"):
        device_for("cuda", Launch(), 0, False)


def test_tasks_of_an_srun_typed_in_an_interactive_shell_are_ranks(monkeypatch):
    env = SRUN | {"SLURM_PTY_PORT": "4000", "SLURM_STEP_NUM_TASKS": "8"}
    monkeypatch.setattr("os.isatty", lambda _: False)
    assert detect_launch(env) == detect_launch(SRUN)
    monkeypatch.setattr("os.isatty", lambda _: True)  # the shell of `srun -n 8 --pty bash` itself
    assert detect_launch(env) == Launch()


@pytest.mark.parametrize(("env", "rank", "size"), [(SRUN, 5, 8), (MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, 1, 2)])
def test_a_wrapper_that_sets_the_rank_keeps_the_launchers_place_on_the_node(env, rank, size):
    launch = detect_launch(env | {"RANK": str(rank), "WORLD_SIZE": str(size)})
    assert launch == detect_launch(env) and device_for("auto", launch, 4, False).index == 1


def test_a_task_that_starts_ranks_of_its_own_places_them_itself():
    launch = detect_launch(SRUN | {"RANK": "11", "WORLD_SIZE": "16", "LOCAL_RANK": "3"})
    assert (launch.launcher, launch.rank, launch.local_rank) == ("environment variables", 11, 3)
