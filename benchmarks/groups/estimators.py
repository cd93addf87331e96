"""Return and advantage estimators, beside TorchRL's vectorised versions."""

from collections.abc import Callable, Iterator

import torch

from benchmarks.harness import Group, Workload, devices, part

# Each estimator's function, and the arguments that it takes after gamma.
ESTIMATORS = {
    "GAE": ("vec_generalized_advantage_estimate", ("lmbda", "state_value", "done")),
    "TD(0)": ("td0_return_estimate", ()),
    "TD(1)": ("vec_td1_return_estimate", ("done",)),
    "TD(λ)": ("vec_td_lambda_return_estimate", ("lmbda", "done")),
}


def estimator(name: str, rows: int, steps: int, device: str, tensor_gamma: bool = False) -> Workload:
    def setup(library: str) -> Iterator[Callable[[], object]]:
        torch.manual_seed(0)
        shape = (rows, steps, 1)
        done = torch.rand(shape, device=device) < 0.1
        optional = {"lmbda": 0.95, "state_value": torch.randn(shape, device=device), "done": done}
        function_name, takes = ESTIMATORS[name]
        function = getattr(part(library, "objectives.value.functional"), function_name)
        arguments = {
            "gamma": torch.full(shape, 0.99, device=device) if tensor_gamma else 0.99,
            "next_state_value": torch.randn(shape, device=device),
            "reward": torch.randn(shape, device=device),
            "terminated": done.clone(),
            **{key: optional[key] for key in takes},
        }
        yield lambda: function(**arguments)

    return Workload(f"{name} [{rows},{steps},1], {'tensor' if tensor_gamma else 'scalar'} γ", setup)


GROUPS = [
    Group(
        "estimators",
        target=40,
        workloads=[
            *(estimator(name, 300, 500, device) for name in ESTIMATORS),
            *(estimator("GAE", rows, 512, device, tensor) for rows in (1, 32) for tensor in (False, True)),
        ],
        device=device,
    )
    for device in devices()
]
