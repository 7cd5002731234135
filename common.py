"""What the scripts share: process setup, metric averaging and logging, and the run folder with its checkpoints."""

import contextlib
import errno
import fcntl
import functools
import hashlib
import json
import math
import multiprocessing
import os
import re
import resource
import signal
import sys
import threading
import time
import zipfile
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import timedelta
from importlib.metadata import version
from pathlib import Path
from typing import Any, TextIO

import torch
import torch.distributed as dist
from PIL import Image
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

FORMAT = 1  # of checkpoints
RANK = int(os.getenv("RANK", 0))
WORLD = int(os.getenv("WORLD_SIZE", 1))
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_stop = Namespace(signal=0, deferred=False)  # the signal that came, and whether it must wait for a save


class UserError(Exception):
    """Something that the user can put right. It is shown as one line, which names the cause and the remedy."""


# ---- Processes ----


@contextlib.contextmanager
def processes() -> Iterator[torch.device]:
    """Join the process group (a group of one without torchrun), yield the device, and end without a hang."""
    handlers = {number: signal.signal(number, _on_signal) for number in SIGNALS}
    _stop.signal = 0
    _stop.deferred = False
    if dist.is_torchelastic_launched():
        threading.Thread(target=_stop_with_launcher, args=[os.getppid()], daemon=True).start()
    try:
        yield _join_group()
    except (UserError, OSError, MemoryError, torch.OutOfMemoryError) as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            sys.exit(f"error: cannot write ({error}): make room and run again")
        message = str(error).split("\ncommon.UserError: ")[-1]  # less the traceback of a loader worker
        sys.exit(f"error: {message.strip()}")
    except RuntimeError as error:
        message = " ".join(str(error).split())
        if WORLD > 1 and re.search("by peer|Broken pipe", message):
            sys.exit(f"rank {RANK} ends because another process has ended")
        if re.search("can't allocate memory|size calculation overflowed", message):
            sys.exit(f"error: out of memory; lower --batch-size, --image-size or the model's size: {message:.200}")
        if "in loading state_dict" in message:
            sys.exit(f"error: the checkpoint does not fit the model; undo the change, or use --init: {message:.300}")
        raise
    finally:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or the DataLoader reports the next two lines as a crash
        for worker in multiprocessing.active_children():
            worker.kill()
        if dist.is_initialized() and (dist.get_backend() == "gloo" or not sys.exc_info()[0]):
            dist.destroy_process_group()  # after a failure, NCCL's could wait for the other ranks
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _join_group() -> torch.device:
    local_world = int(os.getenv("LOCAL_WORLD_SIZE", 1))
    gpus = torch.cuda.device_count()
    if 0 < gpus < local_world:
        raise UserError(f"{local_world} processes but {gpus} GPUs on this node: use --nproc_per_node={gpus}")
    store = next(dist.rendezvous("env://"))[0] if WORLD > 1 else dist.HashStore()
    if local_world == WORLD:  # torchrun's store outlives a restart, and holds the dead ranks' addresses
        store = dist.PrefixStore(os.getenv("TORCHELASTIC_RESTART_COUNT", "0"), store)
    if not torch.cuda.is_available():
        # On busy cores, gloo's network thread wakes, pre-empts the thread whose lock it needs, and spins for
        # milliseconds. Linux's batch policy, which the threads inherit, has no such pre-emption.
        with contextlib.suppress(AttributeError, OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        dist.init_process_group("gloo", store=store, rank=RANK, world_size=WORLD)
        return torch.device("cpu")
    device = torch.device("cuda", int(os.getenv("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    # CPU tensors, such as the stop flag, travel by gloo and so never wait for the GPU.
    dist.init_process_group("cpu:gloo,cuda:nccl", store=store, rank=RANK, world_size=WORLD, device_id=device)
    return device


def _on_signal(number: int, _frame: object) -> None:
    _stop.signal = number
    if not _stop.deferred:
        sys.exit(128 + number)


def stop_requested() -> bool:
    """Whether any rank got a stop signal. Every rank must call it, once a step."""
    number = torch.tensor(_stop.signal)
    if WORLD > 1:
        dist.all_reduce(number, dist.ReduceOp.MAX)  # a rank that stopped alone would leave the others waiting
    if number:
        _stop.signal = int(number)
    return bool(number)


def exit_stopped(step: int) -> None:
    say(f"stopped and saved at step {step}; the same command goes on from there")
    sys.exit(128 + _stop.signal)


def _stop_with_launcher(launcher: int) -> None:
    """A kill -9 of torchrun does not reach the ranks, which would train on and keep the run folder busy."""
    while os.getppid() == launcher:
        time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGTERM)


def start_workers(loader: Iterable[Any]) -> Iterator[Any]:
    """iter(loader), with workers that are deaf to stop signals: a dead worker would end its rank before it saves."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def choose_precision(precision: str, device: torch.device) -> str:
    """Resolve `auto`: bf16 only where the hardware has it, since emulated bf16 is slower than fp32."""
    if precision != "auto":
        return precision
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = any(map(torch.cpu.get_capabilities().get, ["avx512_bf16", "amx_bf16", "bf16"]))
    return "bf16" if native else "fp32"


def autocast(precision: str, device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32")


def hash32(*keys: object) -> int:
    """A seed from numbers and strings. The CPU generator ignores all bits above 32."""
    digest = hashlib.blake2s(repr(keys).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little")


def seed_step(*keys: object) -> None:
    """Seed torch from, say, (seed, step): every rank then draws alike, and a resume needs no generator state."""
    torch.default_generator.manual_seed(hash32(*keys))
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(hash32(*keys))


def generator(*keys: object) -> torch.Generator:
    """A CPU generator whose draws depend on the keys alone."""
    return torch.Generator().manual_seed(hash32(*keys))


@functools.lru_cache(2)
def _shuffled(count: int, seed: int, epoch: int) -> Tensor:
    return torch.randperm(count, generator=generator(seed, "epoch", epoch))


def batch_indices(count: int, batch_size: int, seed: int, step: int) -> Tensor:
    """This rank's samples at a step (from 1). Shuffled epochs are laid end to end and cut into global batches."""
    epoch, start = divmod((step - 1) * batch_size, count)
    batch = _shuffled(count, seed, epoch)[start : start + batch_size]
    while len(batch) < batch_size:
        epoch += 1
        batch = torch.cat([batch, _shuffled(count, seed, epoch)[: batch_size - len(batch)]])
    return shard(batch.clone())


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


# ---- Metrics and messages ----


class Means:
    """Means over samples and ranks. The sums stay on the device until `result`, which every rank must call."""

    def __init__(self) -> None:
        self.sums: dict[str, Any] = defaultdict(float)
        self.counts: dict[str, float] = defaultdict(int)

    def add(self, count: float, **means: Tensor | float) -> None:
        """Each value is a mean over `count` samples."""
        for name, mean in means.items():
            self.sums[name] = self.sums[name] + count * torch.as_tensor(mean).detach().double()
            self.counts[name] += count

    def result(self) -> dict[str, float]:
        """The means, and `count`: the number of samples."""
        own = {name: (float(total), self.counts[name]) for name, total in self.sums.items()}
        ranks: list[Any] = [None] * WORLD
        dist.all_gather_object(ranks, own)  # as dicts, since a rank with no samples does not know the names
        means = {}
        most = 0
        for name in ranks[0]:
            totals, counts = zip(*[rank[name] for rank in ranks if name in rank], strict=True)
            means[name] = sum(totals) / sum(counts)
            most = max(most, sum(counts))
        return means | {"count": most}


def say(text: str, end: str = "\n", stream: TextIO | None = None) -> None:
    """Print on rank 0. With end="\\r", a terminal shows the line until the next one replaces it."""
    stream = stream or sys.stdout
    end = "\x1b[K" + end if stream.isatty() else "\n"
    if RANK == 0:
        with contextlib.suppress(BrokenPipeError):  # Ctrl-C ends a `| tee` before the run has saved
            print(text, end=end, file=stream, flush=True)


def remark(text: str) -> None:
    say(text, stream=sys.stderr)


def to_json(row: dict[str, Any]) -> str:
    """One line of strict JSON, in which a number that is not finite is null."""
    infinite = [name for name, value in row.items() if isinstance(value, float) and not math.isfinite(value)]
    return json.dumps(row | dict.fromkeys(infinite))


def print_row(**row: Any) -> None:
    """A result for programs to read, from rank 0."""
    if RANK == 0:
        print(to_json(row), flush=True)


def to_image(pixels: Tensor) -> Image.Image:
    """From (C, H, W) values between 0 and 1."""
    return to_pil_image(pixels.float().clamp(0, 1).mul(255).round().byte())


# ---- Checkpoints and the run folder ----


def load_checkpoint(file: str | Path, script: str | None = None) -> dict[str, Any]:
    """A dict that torch.save wrote, checked for damage and loaded without running code. No `script` admits any."""
    if not os.path.isfile(file):
        raise UserError(f"there is no file {file}: give a checkpoint, such as a run folder's last.pt")
    saved = None
    with open(file, "rb") as stream, contextlib.suppress(Exception):  # damage can raise nearly any exception
        damaged = zipfile.is_zipfile(stream) and zipfile.ZipFile(stream).testzip()  # torch.load skips the checksums
        if not damaged:
            saved = torch.load(file, map_location="cpu", weights_only=True)
    if not isinstance(saved, dict):
        raise UserError(f"{file} is damaged, or is no dict of tensors and plain values: move it away and use another")
    if "script" in saved and saved.get("format", 0) > FORMAT:
        raise UserError(f"{file} has format {saved['format']}, newer than {FORMAT}: update the scripts")
    if script and saved.get("script") != script:
        writer = f"{saved['script']}.py" if "script" in saved else "another program"
        raise UserError(f"{file} was written by {writer}, not {script}.py: use that, or --init to take its weights")
    return saved


def take_weights(model: nn.Module, weights: dict[str, Any], file: str) -> list[str]:
    """For --init: copy the tensors whose name and shape fit, say which, and return the names that were not filled."""
    own = model.state_dict()
    taken = {name: weights[name] for name in own if getattr(weights.get(name), "shape", None) == own[name].shape}
    if not taken:
        raise UserError(f"--init {file} has no tensor that fits this model: give weights of the same architecture")
    model.load_state_dict(taken, strict=False)
    fresh = [name for name in own if name not in taken]
    unused = [name for name in weights if name not in taken]
    modules = dict.fromkeys(name.split(".")[0] for name in taken)
    say(f"--init: {len(taken)} tensors taken, in {', '.join(modules)}")
    say(f"  left as initialised: {', '.join(fresh) or 'none'}\n  in the file but unused: {', '.join(unused) or 'none'}")
    return fresh


def _default_folder(script: str, args: Namespace, experiment: dict[str, Any]) -> Path:
    """Named after the settings that differ from the defaults, so that the same command finds its run again."""
    defaults = experiment | {"checkpoint": None}
    name = script
    for key, value in vars(args).items():
        if value != defaults.get(key, value):
            name += f"-{key}={value}"
    name = re.sub(r"[^\w.=-]+", "_", name)
    if len(name.encode()) >= 160:
        name = f"{name[:50]}-{hash32(name):08x}"
    return Path("runs", name)


def settle(parser: ArgumentParser, argv: list[str] | None, experiment: dict[str, Any], source: str) -> Namespace:
    """Parse the flags and name the run folder. `experiment` has the defaults of the flags that define a run.

    A --checkpoint supplies the flags that are not given. Resuming supplies only the length and the settings that are
    None, so that any other difference is noticed. Both bring back what the script added to args, such as class names.
    """
    args = parser.parse_args(argv)
    if args.steps and args.epochs:
        raise UserError("--steps and --epochs both set the length: give one of them")
    script = Path(source).stem
    folder = _default_folder(script, args, experiment)
    file = Path(args.checkpoint or Path(args.out or folder, "last.pt"))
    if file.name == "last.pt" and file.with_name("config.json").exists():
        folder = file.parent  # a run goes on where it is
    saved = {}
    if args.checkpoint or file.exists():
        saved = load_checkpoint(file, script)["args"]
    if args.checkpoint or (args.eval and saved):  # parse again, with the saved settings as the defaults
        per_call = {"out", "steps", "epochs", "precision", "compile", "download", "shard", "offload"}
        kept = {key: value for key, value in saved.items() if key not in per_call}
        kept["checkpoint"] = str(file)
        args = parser.parse_args(argv, Namespace(**kept))
    for key, value in saved.items():  # fill in what the script once chose, and has no flag for or was not given
        inherited = key in experiment or (key == "steps" and not args.epochs)
        if key not in args or (inherited and getattr(args, key) is None):
            setattr(args, key, value)
    args.out = args.out or str(folder)
    args.script = script
    args.experiment = list(experiment)
    args.script_hash = hash32(Path(source).read_bytes())
    return args


class RunFolder:
    """The logs and checkpoints of a run, which are written when the script says so. Every rank must make every call.

    `data` is a fingerprint of the data. `best` names the val metric that picks best.pt, as "-loss" if lower is better.
    """

    def __init__(self, args: Namespace, data: int, best: str | None) -> None:
        self.args = args
        self.best = best
        self.folder = Path(args.out)
        self.settings = json.loads(json.dumps(vars(args), default=os.path.abspath))
        self.step = 0
        self.means = Means()  # of the steps since the last train row
        self.state: dict[str, Any] = {  # saved with the checkpoint; a script may add to it
            "data": data,
            "origin": args.checkpoint,
            "evaluated": 0,  # the step of the last evaluation
            "finished": False,
            "best": -math.inf,
            "stale": 0,  # evaluations since the best one
            "log_bytes": 0,
        }

    def resume(self, **parts: Any) -> None:
        """Lock the folder, and restore `step` and `parts` (model=..., optimizer=...) if it holds a run."""
        self.parts = parts
        if RANK == 0:
            self._lock()
        dist.all_reduce(torch.zeros(1))  # nobody reads last.pt before the lock is held
        file = self.folder / "last.pt"
        if self.args.checkpoint and not file.exists():
            file = Path(self.args.checkpoint)
        checksums = zipfile.is_zipfile(file) and hash32([part.CRC for part in zipfile.ZipFile(file).infolist()])
        views: list[Any] = [None] * WORLD
        dist.all_gather_object(views, (checksums, self.state["data"]))
        if len(set(views)) > 1:
            raise UserError("the ranks see different checkpoints or data: put --out and --data on a shared disk")
        if file.exists():
            self._restore(file)
        elif (self.folder / "best.pt").exists():
            raise UserError(f"{file} is gone: copy best.pt there to go on from it, or give another --out")
        if RANK == 0:
            self._open_logs()
        self.clock = Namespace(step=self.step, start=0, paused=0)  # of the last train row; and when a pause began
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

    def _restore(self, file: Path) -> None:
        args = self.args
        saved = load_checkpoint(file, args.script)
        old = saved["args"]
        state = saved["run"]
        self.step = saved["step"]
        if args.checkpoint not in (None, state["origin"]) and not file.samefile(args.checkpoint):
            raise UserError(f"{self.folder} already holds a run: give another --out to go on from {args.checkpoint}")
        same_data = state.pop("data") == self.state["data"]
        for key in args.experiment:
            moved = same_data and isinstance(getattr(args, key), Path)  # a Path says where the data lies
            if key in old and self.settings[key] != old[key] and not moved:
                change = f"--{key.replace('_', '-')} is {self.settings[key]}, but was {old[key]} in {file}"
                raise UserError(f"{change}: restore it, or start a new run with another --out (and --init)")
        if not same_data:
            remark(f"warning: the data changed since {file} was saved")
        if old["script_hash"] != args.script_hash:
            remark(f"warning: {args.script}.py was edited since {file} was saved")

        if state["finished"] and args.steps <= old["steps"]:
            say(f"{file} is finished, at step {self.step}. A larger --steps or --epochs extends it.")
            sys.exit(0)
        if args.steps <= self.step and args.steps != old["steps"]:
            raise UserError(f"{file} is already at step {self.step}: give a larger --steps or --epochs")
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

    def _open_logs(self) -> None:
        versions = {name: version(name) for name in ("torch", "torchvision", "numpy", "tensorboard")}
        config = {"args": self.settings, "command": sys.argv, "versions": versions, "processes": WORLD}
        (self.folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        # Whatever was logged after the checkpoint will be logged again, so it is dropped from both logs.
        self.rows = open(self.folder / "metrics.jsonl", "ab+", buffering=0)  # noqa: SIM115
        self.rows.seek(0)
        kept = self.rows.read(self.state["log_bytes"]).splitlines()
        self.rows.truncate()
        first_dropped = self.step + 1 if self.evaluated else self.step
        # TensorBoard's thread would print a traceback on a full disk, besides raising it here at the next write.
        threading.excepthook = lambda e: None if isinstance(e.exc_value, OSError) else threading.__excepthook__(e)
        self.board = SummaryWriter(self.folder, purge_step=first_dropped, flush_secs=10)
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
        """From here the clock runs, and a stop signal waits for the script to ask `stop_requested`."""
        self.step = step
        if not _stop.deferred:
            self.clock.start += time.perf_counter() - self.clock.paused
        _stop.deferred = True

    def allow_stop(self) -> None:
        """For slow work after a save: until the next step the clock stands, and a signal ends the process at once."""
        self.clock.paused = time.perf_counter()
        _stop.deferred = False
        if _stop.signal:  # it came during the save
            exit_stopped(self.step)

    def log_train(self, lr: float) -> None:
        """Write `means` as a train row, and start them anew."""
        row = self._finite_means()
        del row["count"]
        self.means = Means()
        now = time.perf_counter()
        pace = (now - self.clock.start) / (self.step - self.clock.step)
        self.clock.step = self.step
        self.clock.start = now
        row.update(lr=lr, images_per_s=self.args.batch_size / pace, memory_mb=_peak_memory() / 2**20)
        self._write("train", row)
        steps = self.args.steps
        left = timedelta(seconds=int(pace * (steps - self.step)))
        progress = f"step {self.step}/{steps}  loss {row['loss']:.4f}  {row['images_per_s']:.0f} images/s  {left} left"
        say(progress, "\r" if self.step < steps else "\n")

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
        score = [scores.get(self.best or "", -math.inf)]
        dist.broadcast_object_list(score)  # ranks that round differently might not all save
        is_best = score[0] > self.state["best"]
        if is_best:
            self.state.update(best=score[0], stale=0)
        return is_best

    def log_row(self, split: str, metrics: dict[str, float]) -> None:
        """Write and show a row, such as the test's."""
        self._write(split, metrics)
        say(f"{split} at step {self.step}: " + "  ".join(f"{k} {round(v, 4):.10g}" for k, v in metrics.items()))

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
        """Write a (3, H, W) picture with values from 0 to 1 as <name>.png, and to TensorBoard."""
        if RANK == 0:
            image = to_image(grid)
            image.save(self.folder / f"{name}.png")
            self.board.add_image(name, pil_to_tensor(image), self.step)

    def save(self, name: str) -> None:
        """Write a checkpoint of `parts` and `state`, whole or not at all."""
        checkpoint = {"format": FORMAT, "script": self.args.script, "step": self.step, "args": self.settings}
        checkpoint.update(run=self.state, means=self._finite_means())
        for key, part in self.parts.items():
            checkpoint[key] = part.state_dict()
        for key, tensor in checkpoint["model"].items():
            if not tensor.isfinite().all():
                problem = f"weights such as {key} are not finite at step {self.step}, which is not saved"
                raise UserError(f"{problem}: lower --lr or set --clip")
        if RANK != 0:
            return
        self.state["log_bytes"] = os.fstat(self.rows.fileno()).st_size
        partial = self.folder / ".partial"
        try:
            self.board.flush()
            os.fsync(self.rows)
            with open(partial, "wb") as file:
                torch.save(checkpoint, file)
                file.flush()
                os.fsync(file)
            partial.replace(self.folder / name)
        except (OSError, RuntimeError) as error:
            cause = error if isinstance(error, OSError) else "the disk is full, or the file too large"
            raise UserError(f"cannot write {self.folder / name} ({cause}): make room and run again") from None
        finally:
            partial.unlink(missing_ok=True)

    def finish(self, use: str) -> None:
        """Save last.pt as finished, and show the command that uses the model."""
        self.state.update(evaluated=self.step, finished=True)
        self.save("last.pt")
        if RANK == 0:
            self.board.close()
            self.rows.close()
            self.lock.close()
        say(f"done; use it with: python {self.args.script}.py --checkpoint {self.folder / 'last.pt'} {use}")


def _peak_memory() -> int:
    """In bytes: of the GPU, or else of this process."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


# ---- For forks of the first release ----


class Run(RunFolder):
    """A run folder that also decides when to log, save, evaluate and stop. No script here uses it."""

    def __init__(self, args: Namespace, data: int, best: str | None, **parts: Any) -> None:
        super().__init__(args, data, best)
        self.resume(**parts)

    def stretches(self) -> Iterator[range]:
        """The steps that are left, cut at the evaluations. The first is empty if the run stopped in an evaluation."""
        every = self.args.eval_every or self.args.steps
        while self.state["evaluated"] < self.args.steps:
            first = self.step + 1 if self.evaluated else self.step
            end = min(math.ceil(first / every) * every, self.args.steps)
            if end > self.step:
                self.begin_step(self.step)
            yield range(self.step + 1, end + 1)
            self.state["evaluated"] = end

    def end_step(self, step: int, lr: float, **means: Tensor | float) -> None:
        """Record a step's means over this rank's samples. Logs and saves when due, and stops after a signal."""
        args = self.args
        self.step = step
        self.means.add(len(range(RANK, args.batch_size, WORLD)), **means)
        stopping = stop_requested()
        due = self.due
        if due(args.log_every):
            self.log_train(lr)
        if args.keep_every and step % args.keep_every == 0:
            self.save(f"step_{step:07d}.pt")
        if stopping or due(args.save_every) or due(args.eval_every) or due(args.keep_every):
            self.save("last.pt")
        if stopping:
            exit_stopped(step)
        if due(args.eval_every):
            self.allow_stop()

    def log(self, split: str, metrics: dict[str, float]) -> None:
        """Write a val or test row, and best.pt if this val row is the best so far."""
        if split != "val":
            self.log_row(split, metrics)
        elif self.log_val(metrics):
            self.save("best.pt")
