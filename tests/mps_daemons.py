"""NVIDIA's real MPS control daemon, from Debian. It runs with no GPU, but then has no client."""

import shutil
import subprocess

import psutil

from harness import REPO

CONTROL = REPO / "build/nvidia/bookworm/usr/bin/nvidia-cuda-mps-control"
EXCLUSIVE = 3  # NVML's code for the compute mode.


def install(root):
    (root / "usr/bin").mkdir(parents=True, exist_ok=True)
    shutil.copy(CONTROL, root / "usr/bin")


def ask(pipe, *commands):
    """The daemon's answers. None if there is no daemon."""
    env, text = {"CUDA_MPS_PIPE_DIRECTORY": str(pipe)}, "".join(f"{c}\n" for c in commands)
    done = subprocess.run([CONTROL], input=text, env=env, capture_output=True, text=True)
    return None if done.returncode else done.stdout.splitlines()


def limits(pipe, gpus=1):
    """It shows whole gibibytes, rounded down, and nothing for a size that is not set."""
    sizes = (f"get_default_device_pinned_mem_limit {index}" for index in range(gpus))
    return ask(pipe, "get_default_active_thread_percentage", *sizes)


def process(pipe):
    """The daemon that listens in this folder, which one of the test's own processes started."""
    (found,) = (
        each
        for each in psutil.process_iter(["cmdline", "environ"])
        if (each.info["environ"] or {}).get("CUDA_MPS_PIPE_DIRECTORY") == str(pipe)
        and each.info["cmdline"][1:2] == ["-f"]
    )
    return found
