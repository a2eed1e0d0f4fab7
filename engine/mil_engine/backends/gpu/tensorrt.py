"""Building and running engines, and the one place that calls TensorRT (10 or 11) or TensorRT-RTX."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from mil_engine.backends.gpu.device import Buffer, Device
from mil_engine.backends.gpu.network import Arrays
from mil_engine.core.errors import BackendError, OutOfDeviceMemoryError, first_line, install_hint
from mil_engine.core.storage import read_cached, write_cached

PACKAGES = ("tensorrt", "tensorrt_rtx")


@cache
def library() -> Any:
    """The first of the two packages that is installed. They share the API that we use."""
    for package in PACKAGES:
        try:
            trt = import_module(package)
        except ImportError:
            continue
        if package == "tensorrt" and int(trt.__version__.partition(".")[0]) < 10:
            raise BackendError(f"TensorRT {trt.__version__} is too old; {install_hint('tensorrt')}")
        return trt
    raise BackendError(f"TensorRT is not installed; {install_hint('tensorrt')}")


def runtime_name() -> str:
    return f"{library().__name__} {library().__version__}"


def is_rtx() -> bool:
    """TensorRT-RTX builds without a GPU, and compiles kernels when it loads an engine."""
    return bool(library().__name__ == "tensorrt_rtx")


@cache
def _logger() -> Any:
    """TensorRT keeps the first logger it is given, for the life of the process."""
    trt = library()

    class Logger(trt.ILogger):  # type: ignore[misc,name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.complaints: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            # An engine whose profile holds shapes that it cannot run builds with only a warning.
            if int(severity) <= int(self.ERROR) or (severity == self.WARNING and "profile" in message.lower()):
                self.complaints.append(message)

    return Logger()


def _require(outcome: Any, doing: str) -> Any:
    """TensorRT reports failure as None or False, and gives the cause to the logger."""
    complaints, _logger().complaints = " ".join(_logger().complaints), []
    if outcome is None or outcome is False:
        out_of_memory = "outofmemory" in complaints.lower().replace(" ", "")
        raise (OutOfDeviceMemoryError if out_of_memory else BackendError)(
            f"TensorRT failed {doing}: {' '.join(complaints.split())[:400]}"
        )
    return outcome


def _started(kind: Any) -> Any:
    try:
        return kind(_logger())
    except (TypeError, RuntimeError) as error:  # a TypeError is how its bindings say that they got a null
        cause, _logger().complaints = " ".join(_logger().complaints) or first_line(error), []
        raise BackendError(
            f"TensorRT cannot start ({' '.join(cause.split())[:300]}); check the NVIDIA driver"
        ) from error


def build_engine(model: Path, usual_rows: int, max_rows: int, for_graph: bool, device: Device | None) -> bytes:
    """A strongly typed engine whose input has 1 to `max_rows` rows. Its precision is the graph's own."""
    trt, logger, builder = library(), _logger(), _started(library().Builder)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    _require(parser.parse_from_file(str(model)), f"to parse {model.name}")
    config, profile, source = (
        builder.create_builder_config(),
        builder.create_optimization_profile(),
        network.get_input(0),
    )
    profile.set_shape(source.name, *([rows, *tuple(source.shape)[1:]] for rows in (1, usual_rows, max_rows)))
    _require(config.add_optimization_profile(profile) >= 0, "to take the profile")
    config.clear_flag(trt.BuilderFlag.TF32)  # fp32 means fp32
    if for_graph and is_rtx():  # else it may allocate as it runs, which a graph cannot hold
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    if device and is_rtx():  # its portable engines leave out Turing
        config.num_compute_capabilities = 1
        _require(config.set_compute_capability(trt.ComputeCapability.CURRENT, 0), "to target this GPU")
    plan = builder.build_serialized_network(network, config)
    warned = any("profile" in complaint.lower() for complaint in logger.complaints)
    return bytes(_require(None if warned else plan, f"to build {model.name}"))


class TensorRtNetwork:
    """An execution context for each lane. They run on one stream, so they share their working memory.

    TensorRT-RTX compiles its kernels on this machine, and they are kept in the file `kernels`.
    """

    def __init__(self, device: Device, plan: bytes, one_shape: bool, kernels: Path) -> None:
        # Attributes die in this order, and each of TensorRT's objects must die before those that it was made from.
        self._contexts: dict[int, Any] = {}
        self._config: Any = library().ExecutionContextAllocationStrategy.USER_MANAGED  # else it reserves for max_rows
        self._cache: Any = None
        runtime = _started(library().Runtime)
        self._engine = _require(runtime.deserialize_cuda_engine(plan), "to load the engine")
        self._runtime, self._kernels = runtime, kernels
        self.device, self.stream, self._scratch = device, device.stream(), Buffer(device)
        names = map(self._engine.get_tensor_name, range(self._engine.num_io_tensors))
        source = next(name for name in names if self._engine.get_tensor_mode(name) == library().TensorIOMode.INPUT)
        self.max_rows: int = self._engine.get_tensor_profile_shape(source, 0)[2][0]
        if is_rtx():
            self._configure_rtx(one_shape)

    def _configure_rtx(self, one_shape: bool) -> None:
        config = _require(self._engine.create_runtime_config(), "to make its settings")
        config.set_execution_context_allocation_strategy(self._config)
        # Left to itself it compiles for each shape in the background: too late for a graph, and in vain for a bag.
        strategies = library().DynamicShapesKernelSpecializationStrategy
        config.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER if one_shape else strategies.NONE
        self._config, self._cache = config, _require(config.create_runtime_cache(), "to make its cache")
        self._saved = read_cached(self._kernels)
        if self._saved:
            self._cache.deserialize(self._saved)  # it refuses that of another driver, and compiles again
        _require(config.set_runtime_cache(self._cache), "to take its cache")

    def _save_kernels(self) -> None:
        if self._cache is not None and (compiled := self._cache.serialize()) is not None:
            if (content := bytes(compiled)) != self._saved:
                write_cached(self._kernels, content)
            self._saved = content

    def bind(self, inputs: Arrays, outputs: Arrays, lane: int = 0, repeated: bool = False) -> Callable[[], None]:
        if is_new := lane not in self._contexts:
            self._contexts[lane] = _require(self._engine.create_execution_context(self._config), "to make a context")
        context = self._contexts[lane]
        for name, array in inputs.items():
            _require(context.set_input_shape(name, array.shape), f"to take the shape {array.shape}")
        for name, array in {**inputs, **outputs}.items():
            _require(context.set_tensor_address(name, array.address), f"to bind {name}")
        size = max(256, context.update_device_memory_size_for_shapes())
        context.set_device_memory(self._scratch.reserve(size), self._scratch.size)

        def run() -> None:
            _require(context.execute_async_v3(self.stream.handle), "to run")

        if repeated or is_new:
            run()  # the first run compiles kernels, and does other work that a graph cannot hold
            self.device.await_stream(self.stream)
            self._save_kernels()
        if not repeated or (is_rtx() and not context.is_stream_capturable(self.stream.handle)):
            return run
        return self.device.capture(self.stream, run)

    def release(self) -> None:
        self._contexts.clear()
        self._scratch.release()
