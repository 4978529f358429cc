/* The arrays of rows.py, for the optional kernels of the parent and the workers. */
#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

enum { TERMINATED, TRUNCATED, RESET_ONLY, RESTARTED, DONE, FLAGS };
enum { MAX_HELD = 24 };

typedef struct {
    Py_ssize_t size;
    double *reward, *seconds, *finished_at, *since, *episode_return;
    int32_t *steps;
    int64_t *shown, *needed, *slack, *some_awaited, *replies, *closing, *episode_length;
    uint8_t *awaited, *schema, *flags, *done;
    Py_buffer held[MAX_HELD]; /* which keep all that memory mapped */
    int holding;
} Rows;

typedef struct { uint64_t size, ticket; uint32_t region, horizon; } Command; /* of messages.py */

/* The memory of `owner.name`, which must have this many bytes. After an error it does nothing. */
static void *hold(Rows *rows, PyObject *owner, const char *name, Py_ssize_t bytes) {
    if (PyErr_Occurred()) return NULL;
    Py_buffer *view = &rows->held[rows->holding];
    PyObject *array = PyObject_GetAttrString(owner, name);
    int failed = !array || PyObject_GetBuffer(array, view, PyBUF_WRITABLE);
    Py_XDECREF(array);
    if (failed) return NULL;
    rows->holding++;
    if (view->len != bytes)
        PyErr_Format(PyExc_ValueError, "The kernel does not fit `%s`. Install it again.", name);
    return view->buf;
}

static void hold_rows(Rows *rows, PyObject *owner) {
    PyObject *size = PyObject_GetAttrString(owner, "size");
    Py_ssize_t n = rows->size = size ? PyLong_AsSsize_t(size) : 0;
    Py_XDECREF(size);
#define HOLD(name, count) rows->name = hold(rows, owner, #name, (count) * sizeof *rows->name)
    HOLD(reward, n), HOLD(seconds, n), HOLD(finished_at, n), HOLD(since, n), HOLD(steps, n);
    HOLD(shown, n), HOLD(awaited, n), HOLD(schema, 2 * n), HOLD(flags, FLAGS * n);
    HOLD(needed, 1), HOLD(slack, 1), HOLD(some_awaited, 1), HOLD(replies, 1), HOLD(closing, 1);
    HOLD(episode_return, n), HOLD(episode_length, n);
    rows->done = rows->flags + DONE * n;
}

/* Frees an object that begins with `Rows`. */
static void free_with_rows(PyObject *self, Rows *rows) {
    PyObject *type = (PyObject *)Py_TYPE(self);
    while (rows->holding) PyBuffer_Release(&rows->held[--rows->holding]);
    PyObject_Free(self);
    Py_DECREF(type);
}

static double monotonic(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (now.tv_sec * 1000000000LL + now.tv_nsec) / 1e9;
}

static inline void fence(void) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

static int enough_done(const Rows *rows) {
    Py_ssize_t done = 0;
    uint8_t all = !*rows->some_awaited;
    for (Py_ssize_t i = 0; i < rows->size; i++) done += rows->done[i] & (rows->awaited[i] | all);
    return done >= *rows->needed;
}

/* A view of an array's memory, with its format and shape. False if that has gaps, or is none. */
static int view_of(PyObject *array, Py_buffer *view, int flags) {
    if (!PyObject_GetBuffer(array, view, PyBUF_ND | PyBUF_FORMAT | flags)) return 1;
    PyErr_Clear();
    return 0;
}

/* Whether they have one dtype, and one shape but for so many leading axes of each. */
static int rows_alike(const Py_buffer *a, int a_lead, const Py_buffer *b, int b_lead) {
    int axes = a->ndim - a_lead;
    if (axes < 0 || axes != b->ndim - b_lead || strcmp(a->format, b->format)) return 0;
    while (axes--)
        if (a->shape[a_lead + axes] != b->shape[b_lead + axes]) return 0;
    return 1;
}

static int takes(Py_ssize_t wanted, Py_ssize_t given) {
    if (given != wanted) PyErr_Format(PyExc_TypeError, "It takes %zd arguments.", wanted);
    return given == wanted;
}

#define NAME(variable, text) (variable = PyUnicode_InternFromString(text))

static PyObject *module_with(PyModuleDef *definition, PyType_Spec *spec) {
    PyObject *module = PyModule_Create(definition), *type = module ? PyType_FromSpec(spec) : NULL;
    if (!type || PyModule_AddType(module, (PyTypeObject *)type)) Py_CLEAR(module);
    Py_XDECREF(type);
    return module;
}
