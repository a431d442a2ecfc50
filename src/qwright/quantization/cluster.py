"""A Dask cluster as an executor. Dask schedules the jobs, and repeats those of a lost worker."""

import asyncio
import contextlib
import warnings
from collections.abc import Iterator
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from importlib import metadata
from typing import Any, TypeVar

from qwright.report import InputError, brief, missing_extra, progress

Outcome = TypeVar("Outcome")

_ANSWER_SECONDS = 3
_WORKER_SECONDS = 30  # for a worker to join a cluster that has none
# Jobs are pickled with their classes, and other versions of these would round other bits.
_MUST_MATCH = ("qwright", "numpy", "onnx-ir", "onnxruntime")


@dataclass(frozen=True)
class _Parcel:
    """Dask would look into a list or a dict for tasks."""

    content: object

    def opened(self) -> object:
        return self.content


class Cluster:
    def __init__(self, client: Any, address: str) -> None:
        self._client, self._address = client, address
        self._await_worker()
        self._require_same_versions()
        self.executor: Executor = client.get_executor(pure=False)

    @property
    def threads(self) -> int:
        return max(1, sum(self._threads_by_worker().values()))

    def share(self, thing: object) -> object:
        """What stands for it in a job. Unlike scattered data, a task's result outlives a worker."""
        return self._client.submit(_Parcel.opened, _Parcel(thing), pure=False)

    def result(self, future: Future[Outcome]) -> Outcome:
        while not (wait([future], timeout=1).done or future.cancelled()):
            self._await_worker()
        try:
            return future.result()
        except CancelledError as error:
            raise _gone(self._address, "has dropped its jobs") from error

    def _threads_by_worker(self) -> dict[str, int]:
        try:
            return dict(self._client.nthreads())
        except OSError as error:
            raise _gone(self._address, "has stopped answering") from error

    def _await_worker(self) -> None:
        if self._client.status != "running":
            raise _gone(self._address, "has stopped answering")
        if not self._threads_by_worker():
            progress(f"Waiting for a worker to join {self._address}")
            try:
                self._client.wait_for_workers(1, timeout=_WORKER_SECONDS)
            except TimeoutError as error:
                raise InputError(
                    f"The cluster at {self._address} has no worker. Start one with:"
                    f" dask worker {self._address}"
                ) from error

    def _require_same_versions(self) -> None:
        for package in _MUST_MATCH:
            own = metadata.version(package)
            for worker, found in self._client.run(
                metadata.version, package, on_error="return"
            ).items():
                if found != own:
                    has = f"{package} {found}" if isinstance(found, str) else f"no {package}"
                    raise InputError(f"The worker at {worker} has {has}. Install {own} there.")


@contextlib.contextmanager
def connected(address: str) -> Iterator[Cluster]:
    try:
        from distributed import Client
    except ImportError as error:
        raise missing_extra("dask", "--cluster") from error
    way_out = "Give the address that `dask scheduler` prints, such as tcp://127.0.0.1:8786."
    if not address.strip():  # for which Dask would guess one
        raise InputError(f"--cluster is empty. {way_out}")
    progress(f"Connecting to {address}")
    try:
        with ThreadPoolExecutor(1) as apart:  # a notebook's own thread has a loop already
            apart.submit(asyncio.run, _shake_hands(address)).result()
        client = Client(address, timeout=_ANSWER_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at '{address}' ({brief(error, 100)}). {way_out}"
        ) from error
    with client, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")  # weights are what jobs are about
        yield Cluster(client, address)


async def _shake_hands(address: str) -> None:
    """A client waits for ever on a port that listens but is no scheduler's, as the dashboard's."""
    from distributed import Security, comm

    connecting = comm.connect(address, **Security().get_connection_args("client"))
    await (await asyncio.wait_for(connecting, _ANSWER_SECONDS)).close()


def _gone(address: str, how: str) -> InputError:
    return InputError(f"The cluster at {address} {how}. Restart it, or leave out --cluster.")
