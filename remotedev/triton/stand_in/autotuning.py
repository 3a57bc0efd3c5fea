"""`triton.autotune` and `triton.heuristics`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .kernels import KernelInterface

_LAUNCH_OPTIONS = "num_warps", "num_ctas", "num_stages", "maxnreg", "ir_override"


class Config:
    def __init__(
        self,
        kwargs: dict[str, Any],
        num_warps: int = 4,
        num_stages: int = 3,
        num_ctas: int = 1,
        maxnreg: int | None = None,
        pre_hook: Any = None,
        ir_override: str | None = None,
    ) -> None:
        self.kwargs, self.pre_hook, self.ir_override = kwargs, pre_hook, ir_override
        self.num_warps, self.num_stages, self.num_ctas = num_warps, num_stages, num_ctas
        self.maxnreg = maxnreg

    def all_kwargs(self) -> dict[str, Any]:
        return self.kwargs | {k: v for k in _LAUNCH_OPTIONS if (v := getattr(self, k)) is not None}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(tuple(self.all_kwargs().items()))

    def __repr__(self) -> str:
        return ", ".join(f"{name}: {value}" for name, value in self.all_kwargs().items())


class Autotuner(KernelInterface):
    do_bench: Any  # `tuning.bench` supplies it, unless the program did.

    def __init__(
        self,
        fn: Any,
        arg_names: list[str],
        configs: Sequence[Config],
        key: Sequence[str],
        reset_to_zero: Sequence[str] | None = None,
        restore_value: Sequence[str] | None = None,
        prune_configs_by: dict[str, Any] | None = None,
        pre_hook: Any = None,
        post_hook: Any = None,
        do_bench: Any = None,
        **_: Any,
    ) -> None:
        self.fn, self.arg_names, self.keys = fn, arg_names, key
        self.configs = list(configs) or [Config({})]
        self.reset_to_zero, self.restore_value = (
            list(reset_to_zero or ()),
            list(restore_value or ()),
        )
        self.pre_hook, self.post_hook = pre_hook or self._reset, post_hook or self._restore
        self.user_defined_pre_hook, self.user_defined_post_hook = bool(pre_hook), bool(post_hook)
        pruning = prune_configs_by or {}
        self.early_config_prune = pruning.get("early_config_prune")
        self.perf_model, self.configs_top_k = pruning.get("perf_model"), pruning.get("top_k", 1.0)
        self.do_bench = self._do_bench = do_bench
        self.cache: dict[Any, Config] = {}
        self._given = {"prune_configs_by": prune_configs_by, "do_bench": do_bench}
        self._given |= {"pre_hook": pre_hook, "post_hook": post_hook}

    def __reduce__(self) -> Any:
        given = self.configs, self.keys, self.reset_to_zero, self.restore_value
        return partial(Autotuner, **self._given), (self.fn, self.arg_names, *given)

    def _reset(self, named: dict[str, Any], reset_only: bool = False) -> None:
        for name in self.reset_to_zero:
            if named[name] is not None:
                named[name].zero_()
        kept = () if reset_only else self.restore_value
        self._copies = {name: named[name].clone() for name in kept if named[name] is not None}

    def _restore(self, named: dict[str, Any], exception: Exception | None) -> None:
        while self._copies:
            name, copy = self._copies.popitem()
            named[name].copy_(copy)

    def _bench(self, *args: Any, config: Config, **kwargs: Any) -> Any:
        named = self.nargs | kwargs | config.all_kwargs()

        def launch() -> None:
            if config.pre_hook:
                config.pre_hook(named)
            self.pre_hook(named)
            self.fn.run(*args, **kwargs, **config.all_kwargs())
            self.post_hook(named, exception=None)

        self._copies = {}
        return self.do_bench(launch, quantiles=(0.5, 0.2, 0.8))

    def prune_configs(self, kwargs: dict[str, Any]) -> list[Config]:
        configs, count = self.configs, self.configs_top_k
        if self.early_config_prune:
            configs = self.early_config_prune(configs, self.nargs, **kwargs)
        if not self.perf_model:
            return configs
        count = int(len(self.configs) * count) if isinstance(count, float) else count
        estimate = partial(self.perf_model, **self.nargs, **kwargs)
        return sorted(configs, key=lambda config: estimate(**config.all_kwargs()))[:count]

    def run(self, *args: Any, **kwargs: Any) -> Any:
        self.nargs = dict(zip(self.arg_names, args, strict=False))
        named = self.nargs | kwargs
        dtypes = (str(x.dtype) for x in named.values() if hasattr(x, "dtype"))
        key = *(named[name] for name in self.keys if name in named), *dtypes
        if len(self.configs) > 1 and key not in self.cache:
            configs = self.prune_configs(kwargs)
            times = self.configs_timings = {
                c: self._bench(*args, config=c, **kwargs) for c in configs
            }
            self.cache[key] = min(configs, key=times.__getitem__)
            self.pre_hook(named | self.cache[key].all_kwargs(), reset_only=True)
        config = self.best_config = self.cache.get(key, self.configs[0])
        self.nargs = {}
        if config.pre_hook:
            config.pre_hook(named | config.all_kwargs())
        return self.fn.run(*args, **kwargs, **config.all_kwargs())

    def warmup(self, *args: Any, **kwargs: Any) -> list[Any]:
        return [self.fn.warmup(*args, **kwargs, **each.all_kwargs()) for each in self.configs]


class Heuristics(KernelInterface):
    def __init__(self, fn: Any, values: dict[str, Callable[[dict[str, Any]], Any]]) -> None:
        self.fn, self.arg_names, self.values = fn, fn.arg_names, values

    def run(self, *args: Any, **kwargs: Any) -> Any:
        for name, choose in self.values.items():
            kwargs[name] = choose(dict(zip(self.arg_names, args, strict=False)) | kwargs)
        return self.fn.run(*args, **kwargs)


def autotune(
    configs: Sequence[Config],
    key: Sequence[str],
    prune_configs_by: dict[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    **more: Any,
) -> Callable[[Any], Autotuner]:
    return lambda fn: Autotuner(
        fn, fn.arg_names, configs, key, reset_to_zero, restore_value, prune_configs_by, **more
    )


def heuristics(values: dict[str, Any]) -> Callable[[Any], Heuristics]:
    return partial(Heuristics, values=values)
