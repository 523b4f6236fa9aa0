"""Serves requests whose shapes keep changing, in float16: traffic.py NAME --with eager,inductor,tilewright

After a warm-up on 40 random shapes, which includes all compiling so far, 200 more are drawn and each is timed once,
host time included. A stall is a call of over 100 ms. `inductor` is torch.compile(dynamic=True). The error is
||out - ref|| / ||ref|| against the same module in float32. Several copies of this script may run at once: they warm up
together and time in turn.
"""

import argparse
import copy
import fcntl
import json
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
import workloads
from sweep import spread
from torch import Tensor, nn
from yardstick import LOCK, Inputs, Runner

import tilewright as tw

WARM_UP, TIMED, STALL_S = 40, 200, 0.1


def sentences(draw: random.Random) -> Inputs:
    batch, length = spread(draw, 1, 64), spread(draw, 8, 512)
    lengths = torch.tensor([length, *(draw.randint(length // 2, length) for _ in range(batch - 1))])
    return torch.randint(30000, (batch, length)), (torch.arange(length) < lengths[:, None]).long()


def photos(draw: random.Random) -> Inputs:
    return (workloads.image(spread(draw, 1, 16), 3, draw.randint(160, 640), draw.randint(160, 640)),)


def latents(draw: random.Random) -> Inputs:
    batch = draw.choice([2, 2, 4])
    sample = workloads.image(batch, 4, draw.randint(40, 104), draw.randint(40, 104))
    return sample, torch.tensor([500]), torch.randn(batch, 77, 768)


WORKLOADS: dict[str, tuple[Callable[[], nn.Module], Callable[[random.Random], Inputs]]] = {
    "bert": (lambda: workloads.FirstOutput(transformers.BertModel(transformers.BertConfig())), sentences),
    "resnet50": (lambda: workloads.resnet50(1)[0], photos),
    "sd15_unet": (lambda: workloads.sd15_unet(512, 512)[0], latents),
}
CONTENDERS: dict[str, Callable[[nn.Module], Runner]] = {
    "eager": lambda model: model,
    "inductor": lambda model: torch.compile(model, dynamic=True),
    "tilewright": lambda model: tw.accelerate(copy.deepcopy(model)),
}


def requests(request: Callable[[random.Random], Inputs], seed: str, count: int) -> list[Inputs]:
    draw = random.Random(seed)
    with torch.device("cuda"):
        return [tuple(x.half() if x.is_floating_point() else x for x in request(draw)) for _ in range(count)]


def serve(runner: Runner, calls: list[Inputs], patience_s: float) -> list[float]:
    """Each call's seconds, until patience runs out."""
    times: list[float] = []
    for inputs in calls:
        torch.cuda.synchronize()
        start = time.perf_counter()
        runner(*inputs)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
        if sum(times) > patience_s:
            break
    return times


def figures(warm_up: list[float], times: list[float], found: Tensor, exact: Tensor) -> dict[str, object]:
    return {
        "warm_up_s": round(sum(warm_up), 1),
        "served": [len(warm_up), len(times)],
        "mean_ms": round(1e3 * statistics.mean(times), 2),
        "median_ms": round(1e3 * statistics.median(times), 2),
        "stalls": sum(each > STALL_S for each in times),
        "error": float(f"{(found.float() - exact).norm() / exact.norm():.1e}"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=WORKLOADS)
    parser.add_argument("--with", dest="contenders", default="eager,tilewright", help=", ".join(CONTENDERS))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--patience", type=float, nargs=2, default=(90, 20), help="seconds for the warm-up and the rest"
    )
    parser.add_argument("--json", type=Path, help="append one line to this file")
    args = parser.parse_args()
    build, request = WORKLOADS[args.name]
    with open(LOCK, "w") as lock, torch.no_grad():
        fcntl.flock(lock, fcntl.LOCK_SH)
        torch.manual_seed(0)
        with torch.device("cuda"):
            model = build().eval().half().to(memory_format=torch.channels_last)
        early, later = requests(request, f"{args.seed} early", WARM_UP), requests(request, f"{args.seed} later", TIMED)
        runners = {name: CONTENDERS[name](model) for name in args.contenders.split(",")}
        warm_ups = {name: serve(runner, early, args.patience[0]) for name, runner in runners.items()}
        fcntl.flock(lock, fcntl.LOCK_EX)
        exact = copy.deepcopy(model).float()(*(x.float() if x.is_floating_point() else x for x in later[0]))
        results = {
            name: figures(warm_ups[name], serve(runner, later, args.patience[1]), runner(*later[0]), exact)
            for name, runner in runners.items()
        }
    row = json.dumps({"workload": args.name, "gpu": torch.cuda.get_device_name(), "results": results})
    print(row, flush=True)
    if args.json:
        with args.json.open("a") as out:
            print(row, file=out)


if __name__ == "__main__":
    main()
