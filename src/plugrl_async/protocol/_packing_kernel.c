/* The optional fast path of `find_changes` in frames.py, which says what it does. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <string.h>

enum { CHANGED, KEPT, SHIFTED, REPEATED };
enum { NO_SLOT = -1 };

/* One place in a row: all the frames that could be there, and the number of each row's. */
typedef struct { Py_buffer source, rows; Py_ssize_t size; } Place;

static int holds(PyObject *bytes, const char *frame, Py_ssize_t size) {
    return PyBytes_Size(bytes) == size && !memcmp(PyBytes_AsString(bytes), frame, size);
}

static int open_place(Place *place, PyObject *gather, PyObject *black, Py_ssize_t rows) {
    PyObject *source = PyTuple_GetItem(gather, 0), *numbers = PyTuple_GetItem(gather, 1);
    if (!numbers || PyObject_GetBuffer(source, &place->source, PyBUF_SIMPLE) ||
        PyObject_GetBuffer(numbers, &place->rows, PyBUF_SIMPLE))
        return 0;
    place->size = PyBytes_Size(black);
    int fits = place->size > 0 && place->rows.len == rows * (Py_ssize_t)sizeof(Py_ssize_t);
    for (Py_ssize_t r = 0; fits && r < rows; r++)
        fits = ((size_t *)place->rows.buf)[r] < (size_t)(place->source.len / place->size);
    if (!fits) PyErr_SetString(PyExc_ValueError, "the frames do not fit their sizes");
    return fits;
}

/* Returns the slot's new row. Moves `changes` past what it has written there. */
static PyObject *pack_row(Place *places, Py_ssize_t count, Py_ssize_t r, PyObject *held,
                          char *origins, char **changes) {
    PyObject *row = PyList_New(count), *kept = NULL;
    for (Py_ssize_t k = 0; row && k < count; k++) {
        Py_ssize_t size = places[k].size;
        const char *frame = (char *)places[k].source.buf + size * ((Py_ssize_t *)places[k].rows.buf)[r];
        PyObject *old = PyList_GetItem(held, k);
        if (k + 1 < count && holds(PyList_GetItem(held, k + 1), frame, size)) {
            origins[k] = SHIFTED, kept = Py_NewRef(PyList_GetItem(held, k + 1));
        } else if (k && origins[k - 1] != SHIFTED && holds(kept, frame, size)) {
            origins[k] = REPEATED, Py_INCREF(kept);
        } else if (holds(old, frame, size)) {
            origins[k] = KEPT, kept = Py_NewRef(old);
        } else if ((kept = PyBytes_FromStringAndSize(frame, size))) {
            const char *restrict now = PyBytes_AsString(kept), *restrict before = PyBytes_AsString(old);
            char *restrict difference = *changes;
            for (Py_ssize_t i = 0; i < size; i++) difference[i] = now[i] ^ before[i];
            origins[k] = CHANGED, *changes += size;
        }
        if (!kept || PyList_SetItem(row, k, kept)) Py_CLEAR(row);
    }
    return row;
}

/* find_changes(slots, frames, held, black). Every row in `held` is like `black`. */
static PyObject *find_changes(PyObject *self, PyObject *args) {
    PyObject *slots, *frames, *held, *black, *origins = NULL, *changes = NULL, *result = NULL;
    if (!PyArg_ParseTuple(args, "O!O!O!O!", &PyList_Type, &slots, &PyList_Type, &frames,
                          &PyDict_Type, &held, &PyList_Type, &black))
        return NULL;
    Py_ssize_t rows = PyList_Size(slots), count = PyList_Size(black), row_bytes = 0;
    Place *places = PyMem_Calloc(count + 1, sizeof *places);
    if (!places) return PyErr_NoMemory();
    for (Py_ssize_t k = 0; k < count; k++) {
        PyObject *gather = PyList_GetItem(frames, k);
        if (!gather || !open_place(&places[k], gather, PyList_GetItem(black, k), rows)) goto done;
        row_bytes += places[k].size;
    }
    origins = PyBytes_FromStringAndSize(NULL, rows * count);
    changes = origins ? PyByteArray_FromStringAndSize(NULL, rows * row_bytes) : NULL;
    if (!changes) goto done;
    char *start = PyByteArray_AsString(changes), *end = start;
    for (Py_ssize_t r = 0; r < rows; r++) {
        PyObject *slot = PyList_GetItem(slots, r), *old = PyDict_GetItem(held, slot);
        char *of_row = PyBytes_AsString(origins) + r * count;
        PyObject *row = pack_row(places, count, r, old ? old : black, of_row, &end);
        int failed = !row || (PyLong_AsLong(slot) != NO_SLOT && PyDict_SetItem(held, slot, row));
        Py_XDECREF(row);
        if (failed) goto done;
    }
    if (!PyByteArray_Resize(changes, end - start)) result = PyTuple_Pack(2, origins, changes);
done:
    for (Py_ssize_t k = 0; k < count; k++)
        PyBuffer_Release(&places[k].source), PyBuffer_Release(&places[k].rows);
    PyMem_Free(places);
    Py_XDECREF(origins);
    Py_XDECREF(changes);
    return result;
}

static PyMethodDef methods[] = {{"find_changes", find_changes, METH_VARARGS, NULL}, {NULL}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_packing_kernel", NULL, -1, methods};
PyMODINIT_FUNC PyInit__packing_kernel(void) { return PyModule_Create(&module); }
