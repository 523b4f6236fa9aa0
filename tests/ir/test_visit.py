from tilewright.ir.dtypes import INT32
from tilewright.ir.expr import Var, const
from tilewright.ir.visit import substitute


def test_a_value_that_arithmetic_folds_down_to_is_not_replaced_again():
    i, j = Var("i", INT32), Var("j", INT32)
    assert substitute(i * 2 + j, {i: const(0), j: i}) is i
