"""PyTorch's private names that Tilewright uses. Any release may move one, and `make test-newest` finds out.

Each is bound when it is first asked for, since some of their modules take a second to import.
"""

import pkgutil
from typing import Any

_PATHS = {
    "foreach_zero_": "torch._foreach_zero_",
    "from_functional_tensor": "torch._from_functional_tensor",
    "is_functional_tensor": "torch._is_functional_tensor",
    "reapply_views": "torch._functionalize_enable_reapply_views",
    "sync_functional_tensor": "torch._sync",
    "to_functional_tensor": "torch._to_functional_tensor",
    "next_sequence_number": "torch.autograd._get_sequence_nr",
    "AutoDispatchBelowADInplaceOrView": "torch._C._AutoDispatchBelowADInplaceOrView",
    "DisableAutocast": "torch._C._DisableAutocast",
    "DisableTorchDispatch": "torch._C._DisableTorchDispatch",
    "DisableTorchFunction": "torch._C.DisableTorchFunction",
    "DispatchKey": "torch._C.DispatchKey",
    "TensorBase": "torch._C.TensorBase",
    "TorchDispatchModeKey": "torch._C._TorchDispatchModeKey",
    "dispatch_has_kernel_for_dispatch_key": "torch._C._dispatch_has_kernel_for_dispatch_key",
    "get_dispatch_mode": "torch._C._get_dispatch_mode",
    "has_storage": "torch._C._has_storage",
    "increment_version": "torch._C._increment_version",
    "is_forward_grad_enabled": "torch._C._is_fwd_grad_enabled",
    "is_jit_tracing": "torch._C._is_tracing",
    "len_torch_dispatch_stack": "torch._C._len_torch_dispatch_stack",
    "len_torch_function_stack": "torch._C._len_torch_function_stack",
    "storage_id": "torch._C._storage_id",
    "storage_use_count": "torch._C._storage_Use_Count",
    "keeps_graph": "torch._C._autograd._get_current_graph_task_keep_graph",
    "eval_frame": "torch._C._dynamo.eval_frame",
    "TensorGuards": "torch._C._dynamo.guards.TensorGuards",
    "empty_strided_cpu": "torch._C._dynamo.guards._empty_strided_cpu",
    "empty_strided_cuda": "torch._C._dynamo.guards._empty_strided_cuda",
    "peek_interpreter_stack": "torch._C._functorch.peek_interpreter_stack",
    "parse_to": "torch._C._nn._parse_to",
    "decomposition_table": "torch._decomp.decomposition_table",
    "python_dispatcher": "torch._dispatch.python.enable_python_dispatcher",
    "aot_autograd": "torch._dynamo.backends.common.aot_autograd",
    "dynamo_config": "torch._dynamo.config",
    "RestartAnalysis": "torch._dynamo.exc.RestartAnalysis",
    "GlobalStateSource": "torch._dynamo.source.GlobalStateSource",
    "TensorifyState": "torch._dynamo.symbolic_convert.TensorifyState",
    "compiling_state_context": "torch._export.utils._compiling_state_context",
    "AliasCheckMode": "torch._functorch._aot_autograd.runtime_wrappers._AnalyzeCustomOpInputOutputMode",
    "fx_graph_cse": "torch._functorch.compile_utils.fx_graph_cse",
    "functorch_config": "torch._functorch.config",
    "extract_fwd_bwd_modules": "torch._functorch.partitioners._extract_fwd_bwd_modules",
    "min_cut_partition": "torch._functorch.partitioners.min_cut_rematerialization_partition",
    "detect_fake_mode": "torch._guards.detect_fake_mode",
    "outside_tracing": "torch._guards.tracing",
    "Guard": "torch._guards.Guard",
    "TracingContext": "torch._guards.TracingContext",
    "HigherOrderOperator": "torch._ops.HigherOrderOperator",
    "OpOverload": "torch._ops.OpOverload",
    "DataDependentOutputException": "torch._subclasses.fake_tensor.DataDependentOutputException",
    "DynamicOutputShapeException": "torch._subclasses.fake_tensor.DynamicOutputShapeException",
    "FakeTensor": "torch._subclasses.fake_tensor.FakeTensor",
    "FakeTensorMode": "torch._subclasses.fake_tensor.FakeTensorMode",
    "in_kernel_invocation_manager": "torch._subclasses.fake_tensor.in_kernel_invocation_manager",
    "amp_enter_autocast": "torch.amp._enter_autocast",
    "amp_exit_autocast": "torch.amp._exit_autocast",
    "cuda_sleep": "torch.cuda._sleep",
    "global_forward_hooks": "torch.nn.modules.module._global_forward_hooks",
    "global_forward_pre_hooks": "torch.nn.modules.module._global_forward_pre_hooks",
    "function_mode_stack": "torch.overrides._get_current_function_mode_stack",
    "pytree": "torch.utils._pytree",
    "DeviceContext": "torch.utils._device.DeviceContext",
    "TorchDispatchMode": "torch.utils._python_dispatch.TorchDispatchMode",
    "current_dispatch_mode": "torch.utils._python_dispatch._get_current_dispatch_mode",
    "pop_dispatch_mode": "torch.utils._python_dispatch._pop_mode_temporarily",
    "disable_current_modes": "torch.utils._python_dispatch._disable_current_modes",
    "TreeSpec": "torch.utils._pytree.TreeSpec",
}


def __getattr__(name: str) -> Any:
    if name not in _PATHS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, pkgutil.resolve_name(_PATHS[name]))
