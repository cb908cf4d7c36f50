/* `mode` of `_os/floating_point.py`, which here also shows the traps that are enabled. */
#include "fast.h"

#include <fenv.h>
#include <float.h>

static long mode(void) {
    static volatile const double one = 1, most_of_a_step = 0.75 * DBL_EPSILON, tiny = DBL_MIN / 4;
    long found =
        (one + most_of_a_step > one) + 2 * (-one - most_of_a_step < -one) + 4 * (tiny + tiny > 0);
#ifdef __GLIBC__
    found += 8 * Py_MAX(fegetexcept(), 0);
#endif
    return found;
}

bool is_in_usual_mode(void) {
    return mode() == PyLong_AsLong(the.USUAL_MODE);
}

PyObject *floating_point_mode(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromLong(mode());
}
