/* The optional fast path of `Workbench.simulate`, in workbench.py.
 *
 * It copies states with MuJoCo's C functions, which cannot fail. It steps through MuJoCo's Python
 * package, because only that turns an error of MuJoCo's into an exception. */
#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>

typedef void (*CopyState)(void *model, void *data, double *state, int parts);
typedef struct { int64_t address, start, size; } Array; /* of MuJoCo's, and its place in a record */

static void copy_arrays(const char *table, Py_ssize_t bytes, double *record, int into_record) {
    for (const Array *x = (const Array *)table; (const char *)x < table + bytes; x++) {
        double *theirs = (double *)(intptr_t)x->address, *ours = record + x->start;
        memcpy(into_record ? ours : theirs, into_record ? theirs : ours, x->size * sizeof(double));
    }
}

/* `numbers` lists an owner, a name and a place in the record. */
static int set_numbers(PyObject *numbers, const double *record) {
    for (Py_ssize_t k = 0; k < PyList_Size(numbers); k++) {
        PyObject *field = PyList_GetItem(numbers, k);
        PyObject *value = PyFloat_FromDouble(record[PyLong_AsSsize_t(PyTuple_GetItem(field, 2))]);
        int failed = !value || PyObject_SetAttr(PyTuple_GetItem(field, 0), PyTuple_GetItem(field, 1), value);
        Py_XDECREF(value);
        if (failed) return 0;
    }
    return 1;
}

static int call_each(PyObject *functions) {
    for (Py_ssize_t k = 0; k < PyList_Size(functions); k++) {
        PyObject *result = PyObject_CallNoArgs(PyList_GetItem(functions, k));
        if (!result) return 0;
        Py_DECREF(result);
    }
    return 1;
}

/* simulate(records, width, before, parts, mj_setState, mj_getState, model, data, stages,
 *          varied arrays, varied numbers, derived arrays). It trusts the addresses and places. */
static PyObject *simulate(PyObject *self, PyObject *args) {
    Py_buffer records;
    Py_ssize_t width, before, varied_bytes, derived_bytes;
    int parts;
    unsigned long long set_state, get_state, model, data;
    const char *varied, *derived;
    PyObject *stages, *numbers;
    if (!PyArg_ParseTuple(args, "w*nniKKKKO!y#O!y#", &records, &width, &before, &parts, &set_state,
                          &get_state, &model, &data, &PyList_Type, &stages, &varied, &varied_bytes,
                          &PyList_Type, &numbers, &derived, &derived_bytes))
        return NULL;
    double *record = records.buf, *end = record + records.len / sizeof *record;
    for (; record + width <= end; record += width) {
        copy_arrays(varied, varied_bytes, record, 0);
        if (!set_numbers(numbers, record)) break;
        ((CopyState)(uintptr_t)set_state)((void *)(uintptr_t)model, (void *)(uintptr_t)data,
                                          record + before, parts);
        if (!call_each(stages)) break;
        ((CopyState)(uintptr_t)get_state)((void *)(uintptr_t)model, (void *)(uintptr_t)data, record,
                                          parts);
        copy_arrays(derived, derived_bytes, record, 1);
    }
    PyBuffer_Release(&records);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {{"simulate", simulate, METH_VARARGS, NULL}, {NULL}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_step_kernel", NULL, -1, methods};
PyMODINIT_FUNC PyInit__step_kernel(void) { return PyModule_Create(&module); }
