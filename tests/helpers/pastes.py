"""Made-up tickets in the shapes that real tools print, and the things that happen to them on the way."""

import html
import json

PIP_LIST = """\
Package                      Version
---------------------------- -------------
flashinfer-jit-cache         0.6.9+cu128
nvidia-cuda-runtime          13.0.88
nvidia-curand                10.4.0.35
nvidia-cusolver              12.0.4.66
nvidia-ml-py                 12.575.51
nvidia-nccl-cu13             2.27.7
python-apt                   2.4.0+ubuntu4
distro-info                  1.1build1
"""

FREEZE = """\
aiohttp==3.12.1
-e git+https://bot:hunter2@example.com/team/sglang.git@0a1b2c3#egg=sglang&subdirectory=python
kernels @ https://example.com/wheels/kernels-1.2%2Bcu129-py3-none-any.whl?token=hunter2
Jinja2==3.1.6
nvidia-cuda-runtime==13.0.96
nvidia-cuda-runtime-cu12==12.8.90
torch==2.11.0+cu130
"""

CHECK_ENV = """\
Python: 3.11.9 (main, Apr  6 2024, 17:59:24) [GCC 11.4.0]
CUDA available: True
GPU 0,1: NVIDIA GB300
GPU 0,1 Compute Capability: 10.3
CUDA_HOME: /usr/local/cuda
NVCC: Cuda compilation tools, release 13.0, V13.0.48
CUDA Driver Version: 580.82.07
PyTorch: 2.9.0+cu130
sglang: 0.5.4.post3
sgl_kernel: 0.3.16.post4
flashinfer_python: 0.4.1
flashinfer_cubin: Module Not Found
flashinfer_jit_cache: Module Not Found
python-multipart: 0.0.20
NVIDIA Topology:
\tGPU0\tGPU1\tCPU Affinity
GPU0\t X \tNV18\t0-71

Legend:
  X    = Self
ulimit soft: 65536
"""

COLLECT_ENV = """\
Collecting environment information...
PyTorch version: 2.12.0+cu130
Is debug build: False
CUDA used to build PyTorch: 13.0
ROCM used to build PyTorch: N/A

OS: Ubuntu 24.04.2 LTS (x86_64)
GCC version: (Ubuntu 13.3.0-6ubuntu2~24.04) 13.3.0
Clang version: 18.1.3
CMake version: version 3.28.3
Libc version: glibc-2.39

Python version: 3.12.3 (main, Feb  4 2025, 14:48:35) [GCC 13.3.0] (64-bit runtime)
Python platform: Linux-6.8.0-60-generic-x86_64-with-glibc2.39
Is CUDA available: True
CUDA runtime version: 12.6.85
GPU models and configuration: GPU 0: NVIDIA H100 80GB HBM3
Nvidia driver version: 590.44.01
cuDNN version: Could not collect

CPU:
Architecture:                         x86_64
CPU max MHz:                          3800.0000
BogoMIPS:                             4000.00

Versions of relevant libraries:
[pip3] flashinfer-python==0.6.10
[pip3] torch==2.12.0
[conda] Could not collect
vLLM Version: 0.23.1
"""

CONDA_LIST = """\
# packages in environment at /opt/conda:
#
# Name                    Version                   Build  Channel
_openmp_mutex             4.5                       2_gnu    conda-forge
numpy                     2.1.3           py312h58c1407_0    conda-forge
python                    3.12.7          hc5c86c4_0_cpython    conda-forge
pytorch                   2.5.1           py3.12_cuda12.4_cudnn9.1.0_0    pytorch
readline                  8.2                  h8228510_1
sglang                    0.4.1                    pypi_0    pypi
"""

PIP_LOG = """\
$ pip install torch==2.0.0 sglang
Collecting torch==2.0.0
  Downloading torch-2.9.1-cp312-cp312-manylinux_2_28_aarch64.whl (104.1 MB)
     ━━━━━━━━━━━━━━━━━━━━ 104.1/104.1 MB 61.0 MB/s eta 0:00:00
Requirement already satisfied: numpy>=1.17 in /usr/lib/python3.12/site-packages (from sglang) (2.2.6)
Requirement already satisfied: triton in /usr/lib/python3.12/site-packages (3.4.0)
  Attempting uninstall: triton
    Found existing installation: triton 3.4.0
      Successfully uninstalled triton-3.4.0
Successfully installed nvidia-ml-py-13.580.82 sgl-kernel-0.3.20 torch-2.9.1+cu129
"""

UV_LOG = """\
Using Python 3.12.8 environment at: /srv/venv
Resolved 3 packages in 1.02s
Uninstalled 2 packages in 88ms
Installed 2 packages in 210ms
 - nvidia-cuda-runtime-cu12==12.8.90
 + nvidia-cuda-runtime==13.0.96
 - torch==2.9.1
 + torch==2.11.0
"""

DIGEST = "registry.example.com/team/server@sha256:" + "ab" * 32
INSPECT = json.dumps(
    [
        {
            "Id": "sha256:" + "cd" * 32,
            "RepoTags": ["registry.example.com/team/server:nightly"],
            "RepoDigests": [DIGEST],
            "Config": {"Env": ["CUDA_VERSION=12.9.1", "HF_TOKEN=hunter2"], "Labels": None},
            "Architecture": "arm64",
        }
    ],
    indent=4,
)

ALL = {
    "pip list": PIP_LIST,
    "freeze": FREEZE,
    "check_env": CHECK_ENV,
    "collect_env": COLLECT_ENV,
    "conda": CONDA_LIST,
    "pip log": PIP_LOG,
    "uv log": UV_LOG,
    "inspect": INSPECT,
}


def _prefixed(prefix):
    return lambda text: "".join(prefix + line for line in text.splitlines(keepends=True))


JOURNEYS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "fence": lambda text: f"```text\n{text}\n```\n",
    "fence on the same line": lambda text: f"```{text.strip()}```",
    "details": lambda text: f"<details><summary>Our environment</summary>\n\n```\n{text}\n```\n</details>",
    "quoted": _prefixed("> "),
    "quoted twice": _prefixed(">> "),
    "escaped for a page": lambda text: html.escape(_prefixed("> ")(text)),
    "indented": _prefixed("    "),
    "actions log": _prefixed("2026-03-04T05:06:07.1234567Z "),
    "buildkit log": _prefixed("#14 3.217 "),
    "compose log": _prefixed("server-1  | "),
    "server log": _prefixed("[2026-03-04 05:06:07 TP0] "),
    "worker log": _prefixed("(Worker_TP0 pid=812) INFO 03-04 05:06:07 [env.py:12] "),
    "python log": _prefixed("2026-03-04 05:06:07,123 - INFO - "),
    "job and step": _prefixed("gpu-tests\tInstall the wheels\t2026-03-04T05:06:07.1234567Z "),
    "buildkit failure": _prefixed("12.07 "),
    "host": _prefixed("gpu-a17.example.com: "),
    "rank": _prefixed("[default3]:"),
    "a prefix of nobody's": _prefixed("<7> job/42 @1772600767 >>| "),
    "bold": lambda text: "\n".join(f"\x1b[1m{line}\x1b(B\x1b[m" for line in text.splitlines()),
    "stern": _prefixed("server-7d9f8 worker "),
    "stream": _prefixed("stderr "),
    "error log": _prefixed("ERROR 03-04 05:06:07 [env.py:12] "),
    "srun": _prefixed("0: "),
    "colours": lambda text: text.replace("torch", "\x1b[01;31m\x1b[Ktorch\x1b[m\x1b[K"),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "blank lines": lambda text: text.replace("\n", "\n\n"),
    "upper case": lambda text: text.upper().replace("NULL", "null"),
    "lower case": str.lower,
    "title": lambda text: f"Ticket 4821\nWe tried torch==1.0 before.\n\n{text}\nThanks!\n",
    "one line": lambda text: " ".join(text.split()),
}
