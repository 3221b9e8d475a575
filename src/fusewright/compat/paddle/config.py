"""`Config`: it only records what is asked for. `compilation` says what that means here."""

from __future__ import annotations

import copy
import enum
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeAlias

from fusewright.compat.paddle.absent import refusal
from fusewright.compat.paddle.passes import PassBuilder, our_name
from fusewright.engine.shapes import Range
from fusewright.errors import InputError

PathName: TypeAlias = "str | os.PathLike[str]"
Shapes: TypeAlias = Mapping[str, Sequence[int]]


class PrecisionType(enum.IntEnum):
    Float32 = 0
    Int8 = 1
    Half = 2
    Bfloat16 = 3


@dataclass
class Settings:
    model_dir: str = ""
    program: str | bytes = ""
    params: str | bytes = ""
    threads: int = 1
    precision: PrecisionType = PrecisionType.Float32
    engine: str = "cpu"
    """The back end that runs on the processor."""
    onednn: bool = True
    gpu: bool = False
    device: int = 0
    pool_megabytes: int = 100
    accelerators: list[str] = field(default_factory=list)
    """The devices asked for that no back end drives."""
    cutlass: bool = False
    tensorrt: bool = False
    tensorrt_precision: PrecisionType = PrecisionType.Float32
    workspace_size: int = 1 << 30
    min_subgraph_size: int = 3
    keeps_engines: bool = False
    builder_level: int = 3
    explicit_quantization: bool = False
    ranges: dict[str, Range] = field(default_factory=dict)
    collect_into: str | None = None
    tuned_from: str | None = None
    beyond_ranges: bool = False
    optimizes: bool = True
    passes: PassBuilder = field(default_factory=PassBuilder, repr=False)
    dumped_passes: list[str] = field(default_factory=list)
    cache_dir: str = ""
    profile: bool = False
    quiet: bool = False
    unmet: dict[str, bool] = field(default_factory=dict)
    """The calls that ask for what no back end does, and whether each is in force."""
    switches: dict[str, bool] = field(default_factory=dict)
    """The switches that change nothing here, as they were last set."""


def _reports(setting: str, given: Callable[[Any], Any] = lambda value: value) -> Callable[..., Any]:
    """A method that returns one of the settings."""
    return lambda config: given(getattr(config.settings, setting))


def _sets(setting: str, value: object) -> Callable[..., None]:
    """A method that gives a setting a fixed value."""
    return lambda config, *_, **__: setattr(config.settings, setting, value)


def _unmet(call: str) -> Callable[..., None]:
    """A method that `create_predictor` warns about."""
    return lambda config, *_, **__: operator.setitem(config.settings.unmet, call, True)


def _asked(call: str) -> Callable[..., bool]:
    return _reports("unmet", lambda calls: call in calls)


def _switch(name: str, default: bool) -> tuple[Callable[..., None], Callable[..., bool]]:
    """The method that sets a switch of Paddle's own machinery, and the one that reports it."""

    def switch(config: Config, *settings: object, **named: object) -> None:
        config.settings.switches[name] = all((*settings, *named.values()))

    return switch, _reports("switches", lambda switches: switches.get(name, default))


def _file_name(source: str | bytes) -> str:
    return source if isinstance(source, str) else ""


def _buffer(data: bytes, size: int, what: str) -> bytes:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InputError(f"The {what} buffer must be bytes. Read its file in binary mode.")
    if not 0 <= size <= len(data):
        raise InputError(f"The {what} buffer holds {len(data)} bytes, not {size}. Pass its length.")
    return bytes(data[:size])


class Config:
    """`Config()`, `Config(other)`, `Config(folder)`, `Config(folder, prefix)` or two files."""

    Precision = PrecisionType
    Float32, Int8, Half, Bfloat16 = PrecisionType

    def __init__(self, model: Config | PathName = "", params: PathName | None = None) -> None:
        self.settings: Settings = Settings()
        if isinstance(model, Config):
            self.settings = copy.deepcopy(model.settings)
        else:
            self.set_model(model, params)

    def __copy__(self) -> Config:
        return Config(self)

    # The model

    def set_model(self, model: PathName, params: PathName | None = None) -> None:
        if not all(isinstance(name, str | os.PathLike) for name in (model, params or "")):
            raise InputError("A Config takes paths. For a model in memory, use set_model_buffer.")
        s, model, params = self.settings, os.fspath(model), os.fspath(params or "")
        if not os.path.isdir(model):
            s.model_dir, s.program, s.params = "", model, params
        elif os.path.isfile(params):
            s.model_dir, s.program, s.params = model, "", params
        else:
            s.model_dir, s.program, s.params = model, params and os.path.join(model, params), ""

    def set_prog_file(self, path: PathName) -> None:
        self.settings.program = os.fspath(path)

    def set_params_file(self, path: PathName) -> None:
        self.settings.params = os.fspath(path)

    def set_model_buffer(self, model: bytes, size: int, params: bytes, params_size: int) -> None:
        buffers = _buffer(model, size, "model"), _buffer(params, params_size, "parameter")
        self.settings.program, self.settings.params = buffers

    model_dir = _reports("model_dir")
    prog_file = _reports("program", _file_name)
    params_file = _reports("params", _file_name)
    model_from_memory = _reports("program", lambda program: isinstance(program, bytes))

    # The processor

    def set_cpu_math_library_num_threads(self, count: int) -> None:
        self.settings.threads = count

    def enable_openvino_engine(
        self, inference_precision: PrecisionType = PrecisionType.Float32
    ) -> None:
        self.settings.engine = "openvino"
        self.settings.precision = PrecisionType(inference_precision)

    def disable_onnxruntime(self) -> None:
        if self.settings.engine == "onnxruntime":
            self.settings.engine = "cpu"

    cpu_math_library_num_threads = _reports("threads")
    enable_mkldnn = enable_onednn = _sets("onednn", True)
    disable_mkldnn = disable_onednn = _sets("onednn", False)
    mkldnn_enabled = onednn_enabled = _reports("onednn")
    enable_mkldnn_bfloat16 = enable_onednn_bfloat16 = _sets("precision", PrecisionType.Bfloat16)
    enable_mkldnn_int8 = enable_onednn_int8 = _sets("precision", PrecisionType.Int8)
    mkldnn_int8_enabled = onednn_int8_enabled = _reports("precision", PrecisionType.Int8.__eq__)
    enable_onnxruntime = _sets("engine", "onnxruntime")
    onnxruntime_enabled = _reports("engine", lambda engine: engine == "onnxruntime")
    openvino_engine_enabled = _reports("engine", lambda engine: engine == "openvino")

    # Other devices

    def enable_use_gpu(
        self,
        memory_pool_init_size_mb: int,
        device_id: int = 0,
        precision_mode: PrecisionType = PrecisionType.Float32,
    ) -> None:
        s = self.settings
        s.gpu, s.pool_megabytes, s.device = True, memory_pool_init_size_mb, device_id
        s.precision = PrecisionType(precision_mode)

    def disable_gpu(self) -> None:
        self.settings.gpu = self.settings.cutlass = self.settings.tensorrt = False

    def enable_xpu(self, *settings: object, **named: object) -> None:
        self.settings.accelerators.append("xpu")

    def enable_ipu(self, *settings: object, **named: object) -> None:
        self.settings.accelerators.append("ipu")

    def enable_custom_device(self, device_type: str, *settings: object, **named: object) -> None:
        self.settings.accelerators.append(device_type)

    def enable_tensorrt_engine(
        self,
        workspace_size: int = 1 << 30,
        max_batch_size: int = 1,
        min_subgraph_size: int = 3,
        precision_mode: PrecisionType = PrecisionType.Float32,
        use_static: bool = False,
        use_calib_mode: bool = True,
        use_cuda_graph: bool = False,
    ) -> None:
        s = self.settings
        s.tensorrt, s.workspace_size, s.min_subgraph_size = True, workspace_size, min_subgraph_size
        s.tensorrt_precision, s.keeps_engines = PrecisionType(precision_mode), use_static

    def set_tensorrt_optimization_level(self, level: int) -> None:
        if level not in range(6):
            raise InputError(f"TensorRT's optimization level must be 0 to 5, not {level!r}.")
        self.settings.builder_level = level

    exp_enable_use_cutlass = _sets("cutlass", True)
    use_gpu = _reports("gpu")
    gpu_device_id = _reports("device")
    memory_pool_init_size_mb = _reports("pool_megabytes")
    use_xpu = _reports("accelerators", lambda names: "xpu" in names)
    tensorrt_engine_enabled = _reports("tensorrt")
    tensorrt_precision_mode = _reports("tensorrt_precision")
    tensorrt_optimization_level = _reports("builder_level")
    enable_tensorrt_explicit_quantization = _sets("explicit_quantization", True)
    tensorrt_explicit_quantization_enabled = _reports("explicit_quantization")

    def enable_low_precision_io(self, x: bool = True) -> None:
        self.settings.unmet["enable_low_precision_io"] = bool(x)

    enable_tensorrt_dla = _unmet("enable_tensorrt_dla")
    enable_tensorrt_inspector = _unmet("enable_tensorrt_inspector")
    enable_tensorrt_varseqlen = _unmet("enable_tensorrt_varseqlen")
    exp_disable_mixed_precision_ops = _unmet("exp_disable_mixed_precision_ops")
    exp_enable_mixed_precision_ops = _unmet("exp_enable_mixed_precision_ops")
    exp_disable_tensorrt_ops = _unmet("exp_disable_tensorrt_ops")
    exp_disable_tensorrt_subgraph = _unmet("exp_disable_tensorrt_subgraph")
    exp_specify_tensorrt_subgraph_precision = _unmet("exp_specify_tensorrt_subgraph_precision")
    mark_trt_engine_outputs = _unmet("mark_trt_engine_outputs")
    tensorrt_dla_enabled = _asked("enable_tensorrt_dla")
    tensorrt_inspector_enabled = _asked("enable_tensorrt_inspector")
    tensorrt_varseqlen_enabled = _asked("enable_tensorrt_varseqlen")

    xpu_config = xpu_device_id = refusal("XPU settings", "There is no back end for that device.")
    fraction_of_gpu_memory_for_pool = refusal(
        "pool of GPU memory", "Each model takes what it needs."
    )
    to_native_config = refusal("NativeConfig", "Pass the Config itself to create_predictor.")

    # Shapes

    def set_trt_dynamic_shape_info(
        self,
        min_input_shape: Shapes | None = None,
        max_input_shape: Shapes | None = None,
        optim_input_shape: Shapes | None = None,
        disable_trt_plugin_fp16: bool = False,
    ) -> None:
        least, most, usual = min_input_shape or {}, max_input_shape or {}, optim_input_shape or {}
        if odd := sorted(set(least) ^ set(most) | set(usual) - set(least)):
            raise InputError(f"Give both a least and a greatest shape for {odd}.")
        self.settings.ranges = {
            name: Range(min=least[name], opt=usual.get(name), max=most[name]) for name in least
        }

    def collect_shape_range_info(self, path: PathName) -> None:
        self.settings.collect_into = os.fspath(path)

    def enable_tuned_tensorrt_dynamic_shape(
        self, shape_range_info_path: PathName = "", allow_build_at_runtime: bool = True
    ) -> None:
        self.settings.tuned_from = os.fspath(shape_range_info_path)
        self.settings.beyond_ranges = allow_build_at_runtime

    def shape_range_info_path(self) -> str:
        return self.settings.collect_into or self.settings.tuned_from or ""

    tensorrt_dynamic_shape_enabled = _reports("ranges", bool)
    shape_range_info_collected = _reports("collect_into", lambda path: path is not None)
    tuned_tensorrt_dynamic_shape = _reports("tuned_from", lambda path: path is not None)
    trt_allow_build_at_runtime = _reports("beyond_ranges")

    # Passes and reports

    def switch_ir_optim(self, x: bool = True) -> None:
        self.settings.optimizes = bool(x)

    def set_optimization_level(self, opt_level: int = 2) -> None:
        self.settings.optimizes = opt_level > 0

    def switch_ir_debug(self, x: bool = True, passes: Iterable[str] = ()) -> None:
        self.settings.passes.dumps = bool(x)
        self.settings.dumped_passes = list(map(our_name, passes))

    def delete_pass(self, name: str) -> None:
        self.settings.passes.delete_pass(name)

    def enable_custom_passes(
        self, passes: Iterable[str] = (), custom_pass_only: bool = False
    ) -> None:
        usual = [] if custom_pass_only else self.settings.passes.all_passes()
        added = [name for name in map(our_name, passes) if name not in usual]
        self.settings.passes.set_passes([*added, *usual])

    def set_optim_cache_dir(self, path: PathName) -> None:
        self.settings.cache_dir = os.fspath(path)

    def summary(self) -> str:
        values = ((f.name, getattr(self.settings, f.name)) for f in fields(Settings) if f.repr)
        shown = ((k, f"{len(v)} bytes" if isinstance(v, bytes) else repr(v)) for k, v in values)
        return "\n".join(f"{name:<22}{text}" for name, text in shown)

    ir_optim = _reports("optimizes")
    pass_builder = _reports("passes")
    enable_profile = _sets("profile", True)
    disable_glog_info = _sets("quiet", True)
    glog_info_disabled = _reports("quiet")

    def _needless(self, *settings: object, **named: object) -> None:
        """Accept and ignore a setting that tunes machinery of Paddle's own."""

    enable_memory_optim = enable_new_executor = enable_cinn = enable_ort_optimization = _needless
    set_mkldnn_cache_capacity = set_onednn_cache_capacity = set_bfloat16_op = _needless
    set_mkldnn_op = set_onednn_op = disable_mkldnn_fc_passes = disable_onednn_fc_passes = _needless
    enable_save_optim_model = use_optimized_model = exp_sparse_conv_using_buffer = _needless
    enable_tensorrt_memory_optim = exp_disable_tensorrt_dynamic_shape_ops = _needless
    set_xpu_config = set_xpu_device_id = _needless
    set_ipu_config = set_ipu_custom_info = load_ipu_config = _needless
    enable_new_ir, new_ir_enabled = _switch("new_ir", False)
    switch_specify_input_names, specify_input_name = _switch("input_names", False)
    switch_use_feed_fetch_ops, use_feed_fetch_ops_enabled = _switch("feed_fetch_ops", False)
