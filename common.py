"""What the scripts share, in three parts: processes, metrics, and checkpoints with their run folder."""

import ast
import contextlib
import copy
import errno
import fcntl
import functools
import hashlib
import itertools
import json
import math
import mmap
import multiprocessing
import operator
import os
import pickle
import random
import re
import resource
import shlex
import shutil
import signal
import sys
import textwrap
import threading
import time
import zipfile
import zlib
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, ArgumentTypeError, Namespace
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from datetime import timedelta
from importlib.metadata import version
from multiprocessing.context import ForkContext
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import get_worker_info
from torch.utils.tensorboard import SummaryWriter
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

FORMAT = 1  # of checkpoints
RANK = int(os.getenv("RANK", 0))
WORLD = int(os.getenv("WORLD_SIZE", 1))
LOCAL_RANK = int(os.getenv("LOCAL_RANK", 0))
LOCAL_WORLD = int(os.getenv("LOCAL_WORLD_SIZE", 1))  # the ranks on this node
CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
WORKERS = min(max(CORES // LOCAL_WORLD - 1, 2), 12)  # a rank's cores, less one for itself
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
QUIET_SECONDS = 0.2 if os.isatty(2) else 5  # after which progress is shown
PIPE_BYTES = 2**20  # up to which a pipe is quicker than shared memory
PER_CALL = "out steps epochs precision compile workers download shard offload check_data exact"  # never inherited
WEIGHT_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "net", "weights", "teacher", "student")
RUN_FILES = r"(last|best\w*|step_\d+)\.pt|config\.json|(metrics|predictions)\.jsonl|events\.out.*|.*\.(png|py)"
DEAD_WORKER = "a loader worker died, perhaps for lack of memory; run again, or give --workers 0"
REMEDIES = {  # for torch's errors, by a pattern in their text
    "allocate memory|calculation overflowed|out of memory": "out of memory; lower --batch-size or the model's size",
    "in loading state_dict": "the checkpoint does not fit the model; undo the change, or use --init",
    r"C\+\+ compiler|find C compiler": "--compile needs a compiler; install g++, or leave the flag out",
    "no kernel image": "this torch was not built for this GPU; install a build for an older CUDA from pytorch.org",
    "connectFullMesh|Connection refused": "the nodes cannot reach each other; set GLOO_SOCKET_IFNAME",
}
# What this process must remember between calls.
_own = Namespace(
    signal=0, in_step=False, loading=False, launcher=0, patient_group=None, awaited_workers=[], last_said=0
)


class UserError(Exception):
    """Something that the user can put right. It is shown as one line, which names the cause and the remedy."""


# ---- 1. Processes ----


@contextlib.contextmanager
def processes() -> Iterator[torch.device]:
    """Join the process group (a group of one without torchrun), yield the device, and end without a hang."""
    vars(_own).update(signal=0, in_step=False, launcher=os.getppid())
    handlers = {number: signal.signal(number, _on_signal) for number in SIGNALS}
    if handlers[signal.SIGHUP] == signal.SIG_IGN:  # under nohup
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    torch.set_flush_denormal(True)  # a sharp softmax makes numbers under 1e-38, on which Intel's CPUs crawl
    torch.empty(31 * 2**20, dtype=torch.uint8)  # once glibc has freed so large a block, it keeps a step's for the next
    try:
        _join_group()
        if WORLD > 1:
            _own.patient_group = dist.new_group(backend="gloo", timeout=timedelta(days=7))
        yield current_device()
    except (UserError, OSError, MemoryError) as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            sys.exit(f"error: cannot write ({error}): make room and run again")
        message = str(error).split("\ncommon.UserError: ")[-1].strip()  # less the traceback of a loader worker
        sys.exit(textwrap.indent(message or repr(error), "error: "))
    except RuntimeError as error:
        message = " ".join(str(error).split())
        if re.search("by peer|Broken pipe", message):
            sys.exit(f"rank {RANK} ends because another process has ended")
        for pattern, remedy in REMEDIES.items():
            if re.search(pattern, message):
                sys.exit(f"error: {remedy}: {message:.300}")
        raise
    finally:
        torch.set_flush_denormal(False)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or the DataLoader reports the next two lines as a crash
        for worker in multiprocessing.active_children():
            worker.kill()
        _own.patient_group = None
        if dist.is_initialized() and (dist.get_backend() == "gloo" or not sys.exc_info()[0]):
            dist.destroy_process_group()  # after a failure, NCCL's could wait for the other ranks
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _join_group() -> None:
    if RANK >= WORLD or (WORLD > 1 and not os.environ.keys() >= {"RANK", "MASTER_ADDR", "MASTER_PORT"}):
        raise UserError("RANK or WORLD_SIZE is set, but not by torchrun: unset both, or start the script with torchrun")
    if int(os.getenv("SLURM_STEP_NUM_TASKS", 1)) > WORLD:
        raise UserError("srun started tasks that would each work alone: let it start one torchrun on each node")
    gpus = torch.cuda.device_count()
    if 0 < gpus < LOCAL_WORLD:
        raise UserError(f"{LOCAL_WORLD} processes but {gpus} GPUs on this node: use --nproc_per_node={gpus}")
    store = next(dist.rendezvous("env://"))[0] if WORLD > 1 else dist.HashStore()
    if LOCAL_WORLD == WORLD:  # torchrun's store outlives a restart, and holds the dead ranks' addresses
        store = dist.PrefixStore(os.getenv("TORCHELASTIC_RESTART_COUNT", "0"), store)
    if torch.cuda.is_available():
        torch.cuda.set_device(LOCAL_RANK)
        torch.backends.cudnn.allow_tf32 = False  # outside of training steps, convolutions in fp32 keep all their bits
        # CPU tensors, such as the stop flag, travel by gloo and so never wait for the GPU.
        backend = "cpu:gloo,cuda:nccl"
        return dist.init_process_group(backend, store=store, rank=RANK, world_size=WORLD, device_id=current_device())
    if gpus:
        remark(f"warning: running on the CPU; update the driver for CUDA {torch.version.cuda}")
    # On busy cores, gloo's network thread wakes, pre-empts the thread whose lock it needs, and spins for
    # milliseconds. Linux's batch policy, which the threads inherit, has no such pre-emption.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    dist.init_process_group("gloo", store=store, rank=RANK, world_size=WORLD)


def current_device() -> torch.device:
    """The one that `processes` chose."""
    return torch.device(f"cuda:{LOCAL_RANK}" if torch.cuda.is_initialized() else "cpu")


def _on_signal(number: int, _frame: object) -> None:
    is_stuck = _own.loading and _own.signal == number == signal.SIGINT  # a second Ctrl-C, and still no batch
    _own.signal = number
    if is_stuck or not _own.in_step:
        sys.exit(128 + number)


def stop_requested() -> bool:
    """Whether any rank got a stop signal. Every rank must call it at the end of each step, which also ends TF32."""
    torch.backends.cudnn.allow_tf32 = False
    if dist.is_torchelastic_launched() and os.getppid() != _own.launcher:  # a kill -9 of torchrun spares its ranks
        _own.signal = signal.SIGTERM
    number = _largest(_own.signal)  # a rank that stopped alone would leave the others waiting
    if number:
        _own.signal = number
    return number > 0


def exit_stopped(step: int) -> None:
    say(f"stopped and saved at step {step}; the same command, less any --fresh, goes on from there")
    sys.exit(128 + _own.signal)


def _largest(number: int) -> int:
    """Over all ranks."""
    tensor = torch.tensor(number)
    if WORLD > 1:
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return int(tensor)


def from_all_ranks(value: Any, patient: bool = False) -> list[Any]:
    """Every rank's value. Every rank must call it. `patient` waits for a week, where the usual limit is 30 minutes."""
    values = [value] * WORLD
    if WORLD > 1:
        dist.all_gather_object(values, value, _own.patient_group if patient else None)
    return values


def from_first_rank(value: Any) -> Any:
    """Rank 0's value, for which the others wait patiently."""
    values = [value]
    if WORLD > 1:
        dist.broadcast_object_list(values, 0, _own.patient_group)
    return values[0]


def in_turn(own_results: Iterator[Any], count: int, what: str) -> Iterator[Any]:
    """Of `count` jobs, this rank does those at [RANK::WORLD]. Yields all results in order, and shows the progress."""
    for first in progress(range(0, count, WORLD), what):
        yield from from_all_ranks(next(own_results, None))[: count - first]


def spare_memory() -> int:
    """In bytes: this rank's share of what is free on its node, within the limit of a container or a job."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    with contextlib.suppress(OSError):  # only Linux has these files
        free = Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]
        limits.append(1024 * int(free))
        for version_1, group in re.findall(r":(memory|):/(.*)", Path("/proc/self/cgroup").read_text()):
            for folder in [Path(group), *Path(group).parents]:
                files = Path("/sys/fs/cgroup", version_1, folder).glob("memory.limit_*" if version_1 else "memory.max")
                limits += [int(file.read_text()) for file in files if "max" not in file.read_text()]
    return min(limits) // LOCAL_WORLD


def choose_precision(precision: str, device: torch.device) -> str:
    """Resolve `auto`: bf16 only where the hardware has it, since emulated bf16 is slower than fp32."""
    if precision != "auto":
        return precision
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = any(map(torch.cpu.get_capabilities().get, ["avx512_bf16", "amx_bf16", "bf16"]))
        native &= sys.platform != "darwin"  # where torch's bf16 is reported to be slow
    return "bf16" if native else "fp32"


def autocast(model: nn.Module, precision: str, device: torch.device) -> torch.autocast:
    """The context for this model's forward pass in training."""
    if precision == "bf16" and device.type == "cpu":
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d) and layer.stride[1] > 1 and layer.kernel_size[1] % 2:
                layer.register_forward_pre_hook(_widen)
    return torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32")


def _widen(_layer: nn.Module, inputs: tuple[Tensor]) -> Tensor | None:
    """oneDNN's bf16 gives a strided layer wrong gradients on a map one pixel wide. An odd kernel sees no change."""
    return nn.functional.pad(inputs[0], (0, 1)) if inputs[0].shape[-1] == 1 else None


def hash32(*keys: object) -> int:
    """A seed from numbers and strings. The CPU generator ignores all bits above 32."""
    digest = hashlib.blake2s(repr(keys).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little")


def seed_step(*keys: object) -> None:
    """Seed from, say, (seed, step): every rank then draws alike, and a resume needs no generator state."""
    seed = hash32(*keys)
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def generator_states() -> bytes:
    """They change with any draw on the CPU."""
    return pickle.dumps([torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()])


def generator(*keys: object) -> torch.Generator:
    """A CPU generator whose draws depend on the keys alone."""
    return torch.Generator().manual_seed(hash32(*keys))


@functools.lru_cache(2)
def _shuffled(count: int, seed: int, epoch: int) -> Tensor:
    return torch.randperm(count, generator=generator(seed, "epoch", epoch))


def batch_indices(count: int, batch_size: int, seed: int, step: int) -> Tensor:
    """This rank's samples at a step (from 1). Shuffled epochs are laid end to end and cut into global batches."""
    epoch, start = divmod((step - 1) * batch_size, count)
    batch = _shuffled(count, seed, epoch)[start:]
    while len(batch) < batch_size:
        epoch += 1
        batch = torch.cat([batch, _shuffled(count, seed, epoch)])
    return shard(batch[:batch_size].clone())


def shard(rows: Tensor) -> Tensor:
    """This rank's rows. Nothing is padded, so ranks may differ by a row, and some may get none."""
    return rows[RANK::WORLD]


def gather(rows: Tensor, count: int) -> Tensor:
    """Undo `shard`: all `count` rows, in order, on every rank. No gradient flows through it."""
    if WORLD == 1:
        return rows.detach()
    whole = rows.new_zeros(count, *rows.shape[1:])
    whole[RANK::WORLD] = rows.detach()
    dist.all_reduce(whole)  # a sum with zeros, since all_gather needs as many rows on every rank
    return whole


class _Flag:
    """An Event without a lock. A loader worker that was killed while it held the lock would hang its rank."""

    def __init__(self) -> None:
        self.byte = mmap.mmap(-1, 1)  # shared with forked processes

    def set(self) -> None:
        self.byte[0] = 1

    def is_set(self) -> bool:
        return self.byte[0] == 1


class WorkerContext(ForkContext):
    """A DataLoader's multiprocessing_context. It forks, so that the workers share the memory of their rank."""

    Event: Any = _Flag


def hand_over(array: np.ndarray) -> Any:
    """A loader worker's batch: in shared memory if it is large and there is room, or else through the pipe."""
    with contextlib.suppress(RuntimeError):
        if array.nbytes > PIPE_BYTES and get_worker_info():
            return torch.from_numpy(array).share_memory_()
    return array


def supervise(loader: Iterable[Any]) -> Iterator[Any]:
    """A DataLoader's batches. Its workers ignore stop signals, and the death of one is raised between two steps."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # the workers inherit this, and the hook
    hook = sys.excepthook
    sys.excepthook = lambda *_: None  # it would only report that the rank has left in the midst of a hand-over
    try:
        batches = iter(loader)
    except OSError as error:  # their queues need a few pages of shared memory
        raise UserError(f"cannot start the loader's workers ({error}): lower --workers, or enlarge /dev/shm") from None
    finally:
        sys.excepthook = hook
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    workers = getattr(batches, "_workers", [])
    if workers:
        signal.signal(signal.SIGCHLD, _check_workers)  # torch's handler raises wherever the rank is, even in a save
    while True:
        try:
            _own.awaited_workers = workers
            _check_workers()
            batch = next(batches)
        except StopIteration:
            return
        except (RuntimeError, OSError, EOFError):
            _own.awaited_workers = workers  # torch may have made another error of ours
            _check_workers()
            time.sleep(2 if workers else 0)  # a dying worker hangs up first, and SIGCHLD follows
            raise
        finally:
            _own.awaited_workers = []
        yield batch


def _check_workers(*_: object) -> None:
    if any(worker.exitcode for worker in _own.awaited_workers):
        _own.awaited_workers = []
        raise UserError(DEAD_WORKER)


# ---- 2. Metrics and messages ----


class Means:
    """Means over samples and ranks. The sums stay on the device until `result`, which every rank must call."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), dtype=torch.float64))
        self.counts: dict[str, float] = defaultdict(int)

    def add(self, count: float, **means: Tensor | float) -> None:
        """Each value is a mean over `count` samples."""
        for name, mean in means.items():
            self.sums[name] = self.sums[name].add(torch.as_tensor(mean).detach(), alpha=count)
            self.counts[name] += count

    def result(self) -> dict[str, float]:
        """The means, and `count`: the number of samples."""
        own_sums = {name: total.item() for name, total in self.sums.items()}
        sums = Counter[str]()
        counts = Counter[str]()
        for rank_sums, rank_counts in from_all_ranks((own_sums, self.counts)):  # a rank with no samples has no names
            sums.update(rank_sums)
            counts.update(rank_counts)
        return {name: sums[name] / counts[name] for name in sums} | {"count": max(counts.values(), default=0)}


def say(text: str, end: str = "\n", stream: TextIO | None = None) -> None:
    """Print on rank 0. With end="\\r", a terminal shows the line until the next one replaces it."""
    stream = stream or sys.stdout
    end = "\x1b[K" + end if stream.isatty() else "\n"
    text = text.encode(errors="backslashreplace").decode()  # a file's name need not be valid text
    _own.last_said = time.monotonic()
    if RANK == 0:
        with contextlib.suppress(OSError):  # a closed terminal or `| tee` must not keep the run from saving
            print(text, end=end, file=stream, flush=True)


def remark(text: str) -> None:
    say(text, stream=sys.stderr)


def tick(text: str) -> None:
    """A line of progress, if nothing has been said for a while."""
    if time.monotonic() >= _own.last_said + QUIET_SECONDS:
        say(text, "\r", sys.stderr)


def progress(items: Iterable[Any], what: str, total: int = 0) -> Iterator[Any]:
    """The items, with how many are done shown by the clock."""
    total = total or operator.length_hint(items)
    _own.last_said = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        tick(f"{what}: {done / total:.0%} done" if total else f"{what}: {done:,} so far")


def _spell(metrics: dict[str, float]) -> str:
    return "  ".join(f"{name} {round(value, 4):.10g}" for name, value in metrics.items())


def to_json(row: dict[str, Any]) -> str:
    """One line of strict JSON, in which a number that is not finite is null."""
    infinite = [name for name, value in row.items() if isinstance(value, float) and not math.isfinite(value)]
    return json.dumps(row | dict.fromkeys(infinite))


def print_row(**row: Any) -> None:
    """A result for programs to read, from rank 0."""
    if RANK != 0:
        return
    try:
        print(to_json(row), flush=True)
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if WORLD == 1:  # other ranks would take an exit for a failure
            sys.exit(0)


def to_image(pixels: Tensor) -> Image.Image:
    """From (C, H, W) bytes, or values from 0 to 1. Of other channels than grey or RGB, it shows the first."""
    if pixels.is_floating_point():
        pixels = pixels.float().clamp(0, 1).mul(255).round().byte()
    return to_pil_image(pixels[: 3 if len(pixels) > 2 else 1])


# ---- 3. Checkpoints and the run folder ----


@contextlib.contextmanager
def whole_file(file: Path) -> Iterator[BinaryIO]:
    """Open a file for writing. It takes the place of an older one only once it is complete."""
    file = file.resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{hash32(file.name):08x}.partial")
    try:
        with open(partial, "w+b") as stream:
            yield stream
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def claim_outputs(files: Iterable[Path], use: str) -> str:
    """Refuse to replace any file that this `use` did not write. Returns the mark to put near a new one's either end."""
    mark = f"written by plaintrain: {use};"
    for file in filter(os.path.lexists, files):
        ends = b""
        if file.is_file():
            with open(file, "rb") as stream:
                ends = stream.read(512)
                stream.seek(max(file.stat().st_size - 512, 0))
                ends += stream.read()
        if mark.encode() not in ends:
            raise UserError(f"--to would overwrite {file}, which {use} did not write: give another --to")
    return mark


def load_checkpoint(file: str | Path, script: str | None = None) -> dict[str, Any]:
    """A dict that torch.save wrote, checked for damage and loaded without running code. No `script` admits any."""
    if not os.path.isfile(file):
        raise UserError(f"there is no file {file}: give a checkpoint, such as a run folder's last.pt")
    try:
        if zipfile.is_zipfile(file) and zipfile.ZipFile(file).testzip():  # torch.load skips the checksums
            raise ValueError("a checksum is wrong")
        with torch.serialization.safe_globals([Namespace]):
            saved = torch.load(str(file), map_location="cpu", weights_only=True)
    except Exception as error:  # damage can raise nearly any exception
        raise UserError(f"{file} {_why_unreadable(Path(file), error)}") from None
    if not isinstance(saved, dict):
        raise UserError(f"{file} holds a {type(saved).__name__}, not a dict: give a checkpoint or a state dict")
    if "format" not in saved:
        saved.pop("script", None)  # another program's word; from here on it says that the file is ours
    if "script" in saved and saved["format"] > FORMAT:
        raise UserError(f"{file} has format {saved['format']}, newer than {FORMAT}: update the scripts")
    if script and saved.get("script") != script:
        writer = f"{saved['script']}.py" if "script" in saved else "another program"
        raise UserError(f"{file} was written by {writer}, not {script}.py: use that, or --init to take its weights")
    if "script" in saved and "old_rules" not in saved["args"]:
        _bring_up_to_date(saved)
    return saved


def _bring_up_to_date(checkpoint: dict[str, Any]) -> None:
    """Add what a checkpoint of an earlier release lacks, such that it keeps its preprocessing, splits and classes."""
    settings = checkpoint["args"]
    published = settings.get("pretrained", False) and settings["model"] in ("googlenet", "inception_v3")
    settings.update(old_rules=True, centre_crop=True, origin=0, published=published)
    checkpoint["run"]["data"] = None  # its fingerprint was taken in another way


def _why_unreadable(file: Path, error: Exception) -> str:
    if file.stat().st_size < 500 and b"git-lfs" in file.read_bytes():
        return "is a Git LFS pointer, so the weights were never fetched: run git lfs pull"
    if file.suffix == ".safetensors" and "Safetensor" not in repr(error):
        return "needs the safetensors package and torch 2.13: pip install -U safetensors torch"
    code = re.search(r"(?<=GLOBAL )\S+|TorchScript", str(error))
    if code:
        return f"holds {code[0]}, which cannot be loaded safely: save a plain state dict in the program that wrote it"
    return "is damaged, or is no dict of tensors and plain values: move it away and use another"


def read_weights(file: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """For --init: the tensors of a checkpoint of any program, less wrappers' prefixes; and its settings, if ours."""
    saved = load_checkpoint(file)
    if "script" in saved:
        return saved["model"], saved["args"]
    while any(isinstance(saved.get(key), dict) for key in WEIGHT_KEYS):
        saved = next(saved[key] for key in WEIGHT_KEYS if isinstance(saved.get(key), dict))
    tensors = {name: value for name, value in saved.items() if isinstance(value, Tensor)}
    if not any(tensor.ndim for tensor in tensors.values()):
        raise UserError(f"--init {file} has no weights that are known by its keys, {list(saved)}: save a state dict")
    backbone = [name for name in tensors if "backbone." in name]  # beside which lie the heads of pretraining
    prefixes = r"^((module|model|net|backbone)\.|_orig_mod\.)+|_orig_mod\."
    return {re.sub(prefixes, "", name): tensors[name] for name in backbone or tensors}, {}


def take_weights(model: nn.Module, file: str, weights: dict[str, Any] | None = None) -> list[str]:
    """For --init: copy the tensors whose name and shape fit, say which, and return the names that were not filled."""
    if weights is None:
        weights, _ = read_weights(file)
    own = model.state_dict()
    taken = {name: weights[name] for name in own if getattr(weights.get(name), "shape", None) == own[name].shape}
    if not taken:
        raise UserError(f"--init {file} has no tensor that fits, only such as {list(weights)[:1]}: give its own model")
    own.update(taken)  # which keeps the layers' versions, without which MNASNet does not load
    model.load_state_dict(own)
    fresh = [name for name in own if name not in taken]
    unused = [name for name in weights if name not in taken]
    for fate, names in [("taken", list(taken)), ("left as initialised", fresh), ("in the file but unused", unused)]:
        say(f"--init: {len(names)} tensors {fate}: {textwrap.shorten(', '.join(names), 70) or 'none'}")
    return fresh


class _Help(ArgumentDefaultsHelpFormatter):
    """A default of None is chosen later, and the flag's own help says how."""

    def _get_help_string(self, action: Any) -> str | None:
        return action.help if action.default is None else super()._get_help_string(action)


def new_parser(docstring: str | None) -> ArgumentParser:
    """It also reads @flags.txt, which has a flag and its value on each line, with a shell's quotes and comments."""

    def split_line(line: str) -> list[str]:
        try:
            return shlex.split(line.removeprefix("\ufeff"), comments=True)
        except ValueError as error:
            raise UserError(f"cannot read the flags in the line `{line}` ({error}): mend it") from None

    summary = (docstring or "").split("\n\n")[0]
    parser: Any = ArgumentParser(description=summary, formatter_class=_Help, allow_abbrev=False)
    parser.fromfile_prefix_chars = "@"
    parser.convert_arg_line_to_args = split_line
    return parser


def number(kind: type, least: float, most: float = 1e18) -> Any:
    """An argparse type for numbers in a range."""

    def in_range(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if least <= kind(text) <= most:
                return kind(text)
        raise ArgumentTypeError(f"must be {kind.__name__}, at least {least} and at most {most:g}")

    return in_range


def _plain(settings: dict[str, Any]) -> dict[str, Any]:
    """As checkpoints hold them: paths become absolute, and strings."""
    return json.loads(json.dumps(settings, default=os.path.abspath))


def _read_config(folder: Path) -> dict[str, Any]:
    """A run's config.json. Empty if there is none, or it is another program's."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        config = json.loads((folder / "config.json").read_bytes())
        if "script_hash" in config["args"]:
            return config
    return {}


def _default_folder(script: str, args: Namespace, experiment: dict[str, Any]) -> Path:
    """Named after the settings that differ from the defaults, so that the same command finds its run again."""
    defaults = experiment | {"checkpoint": None}
    changed = {key: value for key, value in vars(args).items() if value != defaults.get(key, value)}
    spelled = script + "".join(f"-{key}={value}" for key, value in changed.items())
    name = re.sub(r"[^\w.=-]+", "_", spelled)
    is_unique = name == spelled and name.count("=") == len(changed)
    if len(name.encode()) >= 160:
        name = f"{name[:50]}-{hash32(name):08x}"
    return Path("runs", name if is_unique else f"{name}-{hash32(spelled, list(changed)):08x}")


def _launch() -> str:
    """What the attempts of one launch share, when torchrun restarts the ranks or Slurm queues a job again."""
    return os.getenv("SLURM_JOB_ID") or os.getenv("TORCHELASTIC_ERROR_FILE", "").split("/attempt_")[0]


def _starts_fresh(args: Namespace, folder: Path) -> bool:
    """Whether --fresh is to act: once for a launch."""
    for file in map(Path, filter(None, [args.checkpoint, args.init])):
        if file.resolve().parent == folder.resolve() and re.fullmatch(RUN_FILES, file.name):
            raise UserError(f"--fresh would move {file} aside: give another --out in place of --fresh")
    restarts = int(os.getenv("TORCHELASTIC_RESTART_COUNT", 0)) + int(os.getenv("SLURM_RESTART_COUNT", 0))
    has_acted = restarts > 0 and _read_config(folder).get("launch") == _launch()
    return not from_first_rank(has_acted)  # each node counts its own restarts


def fill_in(args: Namespace, **settings: Any) -> None:
    """Choose those of these settings that neither a flag nor a checkpoint has."""
    for name, value in settings.items():
        if getattr(args, name, None) is None:
            setattr(args, name, value)


def refuse_idle(args: Namespace, names: str, when: str) -> None:
    """For flags that the others leave without effect: an error if this command gave one of the `names`."""
    for name in names.split():
        if name in args.given:
            raise UserError(f"{args.given[name]} has no effect {when}: leave it out")


def _given_flags(parser: ArgumentParser, args: Namespace, saved: dict[str, Any]) -> dict[str, str]:
    """By name, the flags whose value is neither their default nor what the run has already."""
    defaults = _plain(vars(parser.parse_args([])))
    values = _plain(vars(args))
    flags = {action.dest: action.option_strings[0] for action in parser._actions}
    return {name: flags[name] for name in values if values[name] not in (defaults[name], saved.get(name))}


def settle(
    parser: ArgumentParser, argv: list[str] | None, experiment: dict[str, Any], source: str, uses: dict[str, str]
) -> Namespace:
    """Parse the flags and name the run folder. `experiment` has the defaults of the flags that define a run.

    A --checkpoint supplies the flags that are not given. Resuming supplies only the length and the settings that are
    None, so that any other difference is noticed. Both bring back what the script added to args, such as class names.
    `uses` has the flags that use a trained model, each with the names of the others that it reads. args.use names the
    one that was given, or is None.
    """
    words = sys.argv[1:] if argv is None else argv
    args = parser.parse_args(words)
    script = Path(source).stem
    use = next((name for name in uses if getattr(args, name)), None)
    for flag, value in itertools.pairwise([*words, " "]):
        if (value == "" or re.fullmatch(r"--[\w-]+=", flag)) and not flag.startswith("--out"):
            raise UserError(f"{flag} has an empty value, perhaps from an unset variable: give one")
    if args.steps and args.epochs:
        raise UserError("--steps and --epochs both set the length: give one of them")

    folder = _default_folder(script, args, experiment)
    file = Path(args.checkpoint or Path(args.out or folder, "last.pt"))
    if file.name == "last.pt" and file.with_name("config.json").exists():
        folder = file.parent  # a run goes on where it is
    fresh = args.fresh and _starts_fresh(args, Path(args.out or folder))
    saved = {}
    if args.checkpoint or (file.exists() and not fresh):
        saved = load_checkpoint(file, script)["args"]
    if use and not (args.checkpoint or (use == "eval" and saved)):
        raise UserError("this needs a trained model: give --checkpoint")
    given = _given_flags(parser, args, saved)
    names = list(vars(args))
    read = names[: names.index("eval")]  # the flags of the uses come last, from --eval on
    if use:
        read = [use, "checkpoint", "out", "workers", "precision", *uses[use].split()]
    idle = [flag for name, flag in given.items() if name not in read]
    if idle:
        raise UserError(f"{idle[0]} has no effect on {f'--{use}' if use else 'training'}: leave it out")
    script_hash = hash32(ast.unparse(ast.parse(Path(source).read_bytes())))  # which leaves out comments and layout
    if args.checkpoint or use:  # parse again, with the saved settings as the defaults
        kept = {key: value for key, value in saved.items() if key not in PER_CALL.split()}
        kept["checkpoint"] = str(file)
        args = parser.parse_args(words, Namespace(**kept))
        if saved["script_hash"] != script_hash:
            remark(f"warning: {script}.py was edited since it wrote {file}, so its results may differ")
    for key, value in saved.items():  # fill in what the script once chose, and has no flag for or was not given
        if key not in args or key in experiment or (key == "steps" and not args.epochs):
            fill_in(args, **{key: value})
    fill_in(args, old_rules=False)  # of opening data, which a run of an earlier release keeps
    args.out = args.out or str(folder)
    args.use = use and f"{script} --{use}"
    vars(args).update(source=source, script=script, script_hash=script_hash)
    vars(args).update(fresh=fresh, given=given, experiment=list(experiment))
    return args


class RunFolder:
    """The logs and checkpoints of a run, which are written when the script says so. Every rank must make every call.

    `fingerprint` has a checksum of the data and each split's ids, by which a resume notices changed data, and trained
    images that have moved into val. `best` names the val metric that picks best.pt, as "-loss" if lower is better.
    """

    def __init__(self, args: Namespace, fingerprint: tuple[int, dict[str, Tensor]], best: str | None) -> None:
        checksum, ids = fingerprint
        self.args = args
        self.best = best
        self.folder = Path(args.out)
        self.settings = _plain({key: value for key, value in vars(args).items() if key not in ("given", "source")})
        self.step = 0
        self.lap = (0, time.monotonic())  # the step and the time from which speed is measured
        self.means = Means()  # of the steps since the last train row
        self.code = {file.name: file.read_bytes() for file in (Path(args.source), Path(__file__))}
        self.state: dict[str, Any] = {  # saved with the checkpoint; a script may add to it
            "data": checksum,
            "origin": args.checkpoint,
            "evaluated": 0,  # the step of the last evaluation
            "finished": False,
            "best": -math.inf,
            "stale": 0,  # evaluations since the best one
            "log_bytes": 0,
        }
        self.val_ids = torch.cat([ids["train"][:0], *(ids[split] for split in ids.keys() - {"train", "test"})])
        self.state["trained"] = ids["train"][~torch.isin(ids["train"], self.val_ids)]
        if args.init and os.path.isfile(args.init):
            self.state["init"] = zlib.crc32(Path(args.init).read_bytes())

    def resume(self, **parts: Any) -> None:
        """Lock the folder, and restore `step` and `parts` (model=..., optimizer=...) if it holds a run."""
        self.parts = parts
        last = self.folder / "last.pt"
        if RANK == 0:
            self._lock()
            self._claim()
        from_all_ranks(None)  # nobody reads last.pt before the lock is held
        file = Path(self.args.checkpoint) if self.args.checkpoint and not last.exists() else last
        checksums = zipfile.is_zipfile(file) and hash32([part.CRC for part in zipfile.ZipFile(file).infolist()])
        if len(set(from_all_ranks((checksums, self.state["data"])))) > 1:
            raise UserError("the ranks see different checkpoints or data: put --out and --data on a shared disk")
        if file.exists():
            self._restore(file)
        if RANK == 0:
            self._open_logs()
        args = self.args
        weights = list(parts["model"].parameters())
        say(f"{sum(w.numel() for w in weights):,} parameters, {WORLD} x {weights[0].device.type}, {args.precision}")
        say(f"{args.steps} steps of {args.batch_size} samples ({args.batch_size / WORLD:.3g} a process) in {args.out}")

    def _lock(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self.lock = open(self.folder / ".lock", "w")  # noqa: SIM115
        except OSError as error:
            raise UserError(f"cannot write in {self.folder} ({error.strerror}): give another --out") from None
        try:
            fcntl.lockf(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, not inherited by workers
        except (BlockingIOError, PermissionError):
            raise UserError(f"{self.folder} is in use by another run: stop that, or give another --out") from None
        except OSError:
            remark(f"warning: the disk of {self.folder} has no locks, so a second run there would go unnoticed")

    def _claim(self) -> None:
        """Carry out --fresh, and refuse a folder in which this run could overwrite what is not its own."""
        names = sorted(name for name in os.listdir(self.folder) if re.fullmatch(RUN_FILES, name))
        config = _read_config(self.folder)
        is_run = config and not config.get("foreign")  # a run of an earlier release may share its folder
        if not is_run and names not in ([], ["last.pt"]):
            raise UserError(f"{self.folder} is not a run's alone, and holds {', '.join(names[:5])}: give another --out")
        checkpoints = [name for name in names if name.endswith(".pt")]
        goes_on_here = self.args.checkpoint and self.folder.samefile(Path(self.args.checkpoint).parent)
        if self.args.fresh and names:
            folders = (self.folder / f"earlier-{number}" for number in itertools.count(1))
            aside = next(folder for folder in folders if not folder.exists())
            aside.mkdir()
            for name in sorted(names, key=lambda name: name == "config.json"):  # last: it says whose the others are
                (self.folder / name).rename(aside / name)
            say(f"--fresh: the earlier run is now in {aside}")
        elif checkpoints and "last.pt" not in names and not goes_on_here:
            remedy = f"copy {checkpoints[0]} there to go on from it, or give --fresh or another --out"
            raise UserError(f"{self.folder / 'last.pt'} is gone: {remedy}")

    def _restore(self, file: Path) -> None:
        args = self.args
        saved = load_checkpoint(file, args.script)
        old = saved["args"]
        state = saved["run"]
        self.step = saved["step"]
        if not (args.checkpoint and file.samefile(args.checkpoint)):  # naming the file says to go on, come what may
            remedy = f"start anew with --fresh, or go on with --checkpoint {file}"
            if args.checkpoint not in (None, state["origin"]):
                raise UserError(f"{self.folder} already holds a run: give another --out for {args.checkpoint}")
            if old["script_hash"] != args.script_hash:
                raise UserError(f"{args.script}.py was edited since {file} was saved: {remedy}")
            if "init" in state and self.state.get("init", state["init"]) != state["init"]:
                raise UserError(f"--init {args.init} has changed since this run began: {remedy}")
        checksum = state.pop("data")  # from now on, that of the present data counts
        same_data = checksum == self.state["data"]
        if checksum is None:  # but it may have ids
            same_data = torch.equal(state.get("trained", self.state["trained"]), self.state["trained"])
        for key in args.experiment:
            moved = same_data and isinstance(getattr(args, key), Path)  # a Path says where the data lies
            if (key in old or key in args.given) and self.settings[key] != old.get(key) and not moved:
                change = f"--{key.replace('_', '-')} is {self.settings[key]}, but was {old.get(key)} in {file}"
                remedy = "--init in place of --checkpoint" if args.checkpoint else "--fresh or another --out"
                raise UserError(f"{change}: restore it, or start anew with {remedy}")

        if state["finished"] and args.steps <= old["steps"]:
            if not same_data:
                remedy = "start anew with --fresh, or extend the run with a larger --steps"
                raise UserError(f"the data changed since {file} was finished: {remedy}")
            say(f"{file} is finished, at step {self.step}. A larger --steps or --epochs extends it; --fresh restarts.")
            sys.exit(0)
        if args.steps <= self.step and args.steps != old["steps"]:
            raise UserError(f"{file} is already at step {self.step}: give a larger --steps or --epochs")
        if not same_data:
            self._meet_new_data(state)
            remark(f"warning: the data changed since {file} was saved")
        say(f"resuming at step {self.step}")
        if args.steps != old["steps"]:
            say(f"{'extending' if args.steps > old['steps'] else 'shortening'} the schedule of {old['steps']} steps")

        for name, part in self.parts.items():
            if saved.get(name):  # a loss scaler has no state unless the run was in fp16
                part.load_state_dict(saved[name])
        if not self.folder.samefile(file.parent):  # a new folder has its own log and its own best.pt
            state.update(origin=args.checkpoint, best=-math.inf, stale=0, log_bytes=0)
        if state["finished"]:  # an extension starts its patience afresh
            state.update(finished=False, stale=0)
        self.state |= state
        count = saved["means"].pop("count")
        self.means.add(count / WORLD, **saved["means"])

    def _meet_new_data(self, state: dict[str, Any]) -> None:
        """Val must still be unseen, and the old best score means nothing."""
        if torch.isin(self.val_ids, state["trained"]).any():
            raise UserError("the data changed, and val now holds images that were trained on: undo it, or add --fresh")
        state["trained"] = torch.cat([state["trained"], self.state["trained"]]).unique()
        state.update(best=-math.inf, stale=0)
        best = self.folder / "best.pt"
        aside = self.folder / f"best_until_{self.step:07d}.pt"
        if RANK == 0 and best.exists() and not aside.exists():
            shutil.copy(best, aside)

    def _open_logs(self) -> None:
        versions = {name: version(name) for name in ("torch", "torchvision", "numpy", "tensorboard")}
        config = {"args": self.settings, "command": sys.argv, "versions": versions, "processes": WORLD}
        config["launch"] = _launch()
        with whole_file(self.folder / "config.json") as stream:
            stream.write(f"{json.dumps(config, indent=2)}\n".encode())
        for name, code in self.code.items():
            file = self.folder / name
            if file.exists() and file.read_bytes() != code:  # it trained the steps so far
                file.rename(file.with_stem(f"{file.stem}_{hash32(file.read_bytes()):08x}"))
            if not file.exists():
                with whole_file(file) as stream:
                    stream.write(code)
        # Whatever was logged after the checkpoint will be logged again, so it is dropped from both logs.
        self.rows = open(self.folder / "metrics.jsonl", "ab+", buffering=0)  # noqa: SIM115
        self.rows.seek(0)
        kept = self.rows.read(self.state["log_bytes"]).splitlines()
        self.rows.truncate()
        first_dropped = self.step + 1 if self.evaluated else self.step
        # TensorBoard's thread would print a traceback on a full disk, besides raising it here at the next write.
        threading.excepthook = lambda e: None if isinstance(e.exc_value, OSError) else threading.__excepthook__(e)
        self.board = SummaryWriter(self.folder, purge_step=first_dropped, flush_secs=10)
        self.board.add_text("settings", f"```\n{json.dumps(self.settings, indent=2)}\n```", first_dropped)
        for row in map(json.loads, kept[-1:]):
            if row["step"] >= first_dropped:  # a train row, which went with its step's evaluation
                self._plot(row)

    @property
    def evaluated(self) -> bool:
        """Whether the present step has had its evaluation, or is step 0."""
        return self.state["evaluated"] == self.step

    def due(self, every: int) -> bool:
        """Whether the present step is the last one, or a multiple of an `every` above 0."""
        return self.step == self.args.steps or (every > 0 and self.step % every == 0)

    def begin_step(self, step: int) -> None:
        """From here the clock runs, convolutions may use TF32, and a stop signal waits for `stop_requested`."""
        if not _own.in_step:  # the first step, or the first after an evaluation
            self.lap = (self.step, time.monotonic())
        if self.step > self.lap[0]:
            tick(self._speed())
        self.step = step
        torch.backends.cudnn.allow_tf32 = True
        _own.in_step = True

    def next_batch(self, batches: Iterator[Any]) -> Any:
        """next(batches). If that fails on any rank, as on a bad image, all save the step before this one, and end."""
        failure = None
        try:
            _own.loading = True
            batch = next(batches)
        except (Exception, SystemExit) as error:
            failure = error
        _own.loading = False
        if not _largest(1 if failure else 0):  # the others would go on into the step, and could not save
            return batch
        self.step -= 1
        if self.step:
            self.save("last.pt")
        remark(f"stopped at step {self.step}, with nothing lost; if images are bad, --check-data names all at once")
        from_all_ranks(None)  # torchrun would end rank 0 in its save
        raise failure or SystemExit(1)

    def allow_stop(self) -> None:
        """For slow work after a save: until the next step the clock stands, and a signal ends the process at once."""
        _own.in_step = False
        if _own.signal:  # it came during the save
            exit_stopped(self.step)

    def _pace(self) -> float:
        """Seconds a step, since the start of the lap."""
        first, start = self.lap
        return (time.monotonic() - start) / (self.step - first)

    def _speed(self) -> str:
        left = timedelta(seconds=int(self._pace() * (self.args.steps - self.step)))
        return f"step {self.step}/{self.args.steps}  {self.args.batch_size / self._pace():.0f} images/s  {left} left"

    def log_train(self, lr: float) -> None:
        """Write `means` as a train row, and start them anew."""
        row = self._finite_means()
        del row["count"]
        self.means = Means()
        say(f"{self._speed()}  {_spell(row)}")
        row.update(lr=lr, images_per_s=self.args.batch_size / self._pace(), memory_mb=_peak_memory() / 2**20)
        self._write("train", row)
        self.lap = (self.step, time.monotonic())

    def _finite_means(self) -> dict[str, float]:
        means = self.means.result()
        if not math.isfinite(means.get("loss", 0)):
            raise UserError(f"the loss is not finite by step {self.step}, which is not saved: lower --lr or set --clip")
        return means

    def log_val(self, metrics: dict[str, float]) -> bool:
        """Write a val row, and return whether it is the best so far."""
        self.log_row("val", metrics)
        self.state["evaluated"] = self.step
        self.state["stale"] += 1
        scores = metrics | {f"-{name}": -value for name, value in metrics.items()}
        score = from_all_ranks(scores.get(self.best or "", -math.inf))[0]  # ranks that round differently must all save
        is_best = score > self.state["best"]
        if is_best:
            self.state.update(best=score, stale=0)
        return is_best

    def log_row(self, split: str, metrics: dict[str, float]) -> None:
        """Write and show a row, such as the test's."""
        self._write(split, metrics)
        say(f"{split} at step {self.step}: {_spell(metrics)}")

    def _write(self, split: str, metrics: dict[str, float]) -> None:
        if RANK == 0:
            row = {"step": self.step, "split": split, **metrics}
            self.rows.write(f"{to_json(row)}\n".encode())
            self._plot(row)

    def _plot(self, row: dict[str, Any]) -> None:
        for name, value in row.items():
            if name not in ("step", "split") and value is not None:
                self.board.add_scalar(f"{row['split']}/{name}", value, row["step"])

    def picture(self, name: str, grid: Tensor) -> None:
        """Write a (C, H, W) picture with values from 0 to 1 as <name>.png, and to TensorBoard."""
        if RANK == 0:
            image = to_image(grid)
            self.board.add_image(name, pil_to_tensor(image), self.step)
            with whole_file(self.folder / f"{name}.png") as stream:
                image.save(stream, "png")

    def save(self, name: str) -> None:
        """Write a checkpoint of `parts` and `state`, whole or not at all."""
        checkpoint = {"format": FORMAT, "script": self.args.script, "step": self.step, "args": self.settings}
        checkpoint["means"] = self._finite_means()
        distinct = {id(part): part for part in self.parts.values()}  # `model` and `live` are often one, stored once
        states = {key: _on_cpu(part.state_dict()) for key, part in distinct.items()}
        checkpoint |= {key: states[id(part)] for key, part in self.parts.items()}
        for key, tensor in checkpoint["model"].items():
            if not tensor.isfinite().all():
                raise UserError(f"weights such as {key} are not finite at step {self.step}: lower --lr or set --clip")
        if RANK != 0:
            return
        self.state["log_bytes"] = os.fstat(self.rows.fileno()).st_size
        try:
            self.board.flush()
            os.fsync(self.rows)
            with whole_file(self.folder / name) as file:
                torch.save(checkpoint | {"run": _on_cpu(self.state)}, file)
                file.flush()
                os.fsync(file)
        except (OSError, RuntimeError) as error:
            cause = error if isinstance(error, OSError) else "the disk is full, or the file too large"
            raise UserError(f"cannot write {self.folder / name} ({cause}): make room and run again") from None

    def finish(self, use: str) -> None:
        """Save last.pt as finished, and show the command that uses the best model."""
        self.state.update(evaluated=self.step, finished=True)
        self.save("last.pt")
        if RANK == 0:
            self.board.close()
            self.rows.close()
            self.lock.close()
        result = self.folder / ("best.pt" if self.state["best"] > -math.inf else "last.pt")
        say(f"done; use it with: python {self.args.script}.py --checkpoint {shlex.quote(str(result))} {use}")


def _on_cpu(state: Any) -> Any:
    """So that plain torch.load opens it where there is no GPU."""
    if isinstance(state, dict):
        state = copy.copy(state)  # which keeps a state dict's metadata
        for name in state:
            state[name] = _on_cpu(state[name])
    return state.to("cpu") if isinstance(state, Tensor) else state  # with its strides, which a fused optimiser needs


def _peak_memory() -> int:
    """In bytes: of the GPU, or else of this process."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
