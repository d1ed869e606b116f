"""A Relax model that calls an exported RMS norm. It does not import tvmops.

docs/deploying.md has the commands.
"""

import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Model:
    @R.function
    def main(x: R.Tensor((2, 2), "float32"), gain: R.Tensor((2,), "float32")):
        y = R.call_dps_packed("rms_norm", (x, gain, 1e-6), R.Tensor((2, 2), "float32"))
        return R.add(x, y)


tvm.register_global_func("rms_norm", tvm.runtime.load_module("ops.so")["rms_norm"])
machine = relax.VirtualMachine(tvm.compile(Model, "llvm"), tvm.cpu())

x = tvm.runtime.tensor(np.array([[3, 4], [1, -1]], np.float32))
gain = tvm.runtime.tensor(np.array([1, 2], np.float32))
print("x[0] + y[0] = {:.3f} {:.3f}".format(*machine["main"](x, gain).numpy()[0]))
