/* The optional fast path of the parent. It has the methods of tracker.py, on the arrays of a plain
 * `Tracker`, and two shortcuts for `Pool`, which answer False to all but the plainest case.
 *
 * No Python code runs in here, so Ctrl-C cannot interrupt a change. */
#include "shared/rows.h"
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>

typedef struct {
    PyObject_HEAD
    Rows rows;
    uint8_t *pending, *finished, *flags;
    double *rewards;
    int64_t *order, *block_starts;
    PyObject *given; /* the constructor's arguments, which keeps these alive: */
    PyObject *plain, *first_column, *empty, *object_dtype;
    /* The plain tracker's arrays, which `rows.held` keeps alive. */
    PyObject *everyone, *flags_array, *rewards_array, *order_array;
} Kernel;

static PyObject *ADD, *AMONG, *APPEND, *AT_LEAST, *COPY, *LEAVE, *LINE, *PATIENCE;

static PyObject *copy_of(PyObject *array) {
    return array ? PyObject_CallMethodObjArgs(array, COPY, NULL) : NULL;
}

static PyObject *copy_of_temporary(PyObject *array) {
    PyObject *copy = copy_of(array);
    Py_XDECREF(array);
    return copy;
}

/* Copy a mask of `size` bools out of an array, which may have gaps. None stands for all true. */
static int read_mask(PyObject *array, Py_ssize_t size, uint8_t *mask) {
    Py_buffer view;
    if (array == Py_None) return memset(mask, 1, size), 1;
    if (PyObject_GetBuffer(array, &view, PyBUF_STRIDES)) return 0;
    int failed = PyBuffer_ToContiguous(mask, &view, size, 'C'); /* which checks the length */
    PyBuffer_Release(&view);
    return !failed;
}

/* Copy env ids into `self->order`. Returns how many, or -1 after an error. */
static Py_ssize_t read_ids(Kernel *self, PyObject *array) {
    Py_ssize_t size = self->rows.size, count = size;
    if (array == self->everyone) {
        while (size--) self->order[size] = size;
        return count;
    }
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_RECORDS_RO)) return -1;
    count = view.len / sizeof *self->order;
    int fits = view.ndim == 1 && view.itemsize == sizeof *self->order && count <= size &&
               strchr("lq", view.format[0]) &&
               !PyBuffer_ToContiguous(self->order, &view, view.len, 'C');
    PyBuffer_Release(&view);
    for (Py_ssize_t k = 0; fits && k < count; k++) fits = (uint64_t)self->order[k] < (uint64_t)size;
    if (!fits) PyErr_SetString(PyExc_ValueError, "These are not the 64-bit ids of envs.");
    return fits ? count : -1;
}

static PyObject *first_of_order(Kernel *self, Py_ssize_t count) {
    return copy_of_temporary(PySequence_GetSlice(self->order_array, 0, count));
}

static PyObject *look(Kernel *self, PyObject *unused) {
    const uint8_t *done = self->rows.done;
    if (!self->block_starts) memcpy(self->finished, done, self->rows.size);
    for (Py_ssize_t i = 0; self->block_starts && i < self->rows.size; i++)
        self->finished[i] = done[self->block_starts[i]];
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    return Py_NewRef(Py_None);
}

static PyObject *take(Kernel *self, PyObject *among) {
    Rows *rows = &self->rows;
    Py_ssize_t size = rows->size, taken = 0, ended = 0;
    uint8_t *flags = self->flags, *mask = flags + DONE * size;
    if (!read_mask(among, size, mask)) return NULL;
    for (Py_ssize_t i = 0; i < size; i++) taken += mask[i] &= self->finished[i];
    for (int flag = 0; flag < DONE; flag++)
        for (Py_ssize_t i = 0; i < size; i++)
            flags[flag * size + i] = rows->flags[flag * size + i] & mask[i];
    for (Py_ssize_t i = 0; i < size; i++) self->rewards[i] = mask[i] ? rows->reward[i] : 0.0;

    /* All that can fail comes before the change. */
    PyObject *items[FLAGS + 3] = {copy_of(self->flags_array)}, *result = NULL;
    int made = items[0] != NULL;
    for (int flag = 0; made && flag < FLAGS; flag++)
        made = (items[1 + flag] = PySequence_GetItem(items[0], flag)) != NULL;
    for (Py_ssize_t i = 0; i < size; i++) ended += flags[i] |= flags[TRUNCATED * size + i];
    if (made && (items[FLAGS + 1] = copy_of_temporary(PySequence_GetItem(self->flags_array, 0))) &&
        (items[FLAGS + 2] = copy_of(self->rewards_array)))
        result = PyTuple_Pack(FLAGS + 5, items[0], items[1], items[2], items[3], items[4], items[5],
                              items[6], items[7], taken == size ? Py_True : Py_False,
                              ended ? Py_True : Py_False);
    for (int k = 0; k < FLAGS + 3; k++) Py_XDECREF(items[k]);

    for (Py_ssize_t i = 0; result && i < size; i++) {
        if (!mask[i]) continue; /* a worker may be writing its rows */
        for (int flag = 0; flag < FLAGS; flag++) rows->flags[flag * size + i] = 0;
        self->pending[i] = self->finished[i] = 0;
        rows->shown[i] ^= 1;
    }
    return result;
}

typedef struct { double at; int64_t id; } Finish;

static int earlier(const void *first, const void *second) {
    const Finish *a = first, *b = second;
    return a->at != b->at ? (a->at > b->at) - (a->at < b->at) : (a->id > b->id) - (a->id < b->id);
}

static PyObject *in_order(Kernel *self, PyObject *mask) {
    Py_ssize_t size = self->rows.size, count = 0;
    if (!read_mask(mask, size, self->flags)) return NULL;
    Finish *finishes = PyMem_Malloc(size * sizeof *finishes);
    if (!finishes) return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < size; i++)
        if (self->flags[i])
            finishes[count++] = (Finish){self->rows.finished_at[self->block_starts ? self->block_starts[i] : i], i};
    qsort(finishes, count, sizeof *finishes, earlier);
    for (Py_ssize_t k = 0; k < count; k++) self->order[k] = finishes[k].id;
    PyMem_Free(finishes);
    return first_of_order(self, count);
}

static PyObject *finals(Kernel *self, PyObject *const *args, Py_ssize_t given) {
    Py_ssize_t count = takes(2, given) ? read_ids(self, args[1]) : -1;
    if (count < 0 || !read_mask(args[0], count, self->flags)) return NULL;
    PyObject *result = PyObject_CallFunction(self->empty, "nO", count, self->object_dtype);
    for (Py_ssize_t k = 0; result && k < count; k++) {
        if (!self->flags[k]) continue;
        Py_ssize_t row = 2 * self->rows.size + self->order[k];
        PyObject *final = copy_of_temporary(PySequence_GetItem(self->first_column, row));
        if (!final || PySequence_SetItem(result, k, final)) Py_CLEAR(result);
        Py_XDECREF(final);
    }
    return result;
}

/* Mark in `chosen` the idle envs, or `ids`, and list them in `order`. -1 unless all can start. */
static Py_ssize_t choose(Kernel *self, PyObject *ids, uint8_t *chosen) {
    Py_ssize_t count = 0, size = self->rows.size;
    if (ids == Py_None) {
        for (Py_ssize_t i = 0; i < size; i++)
            if ((chosen[i] = !self->pending[i])) self->order[count++] = i;
        return count;
    }
    if (Py_TYPE(ids) != Py_TYPE(self->everyone)) return -1;
    memset(chosen, 0, size);
    count = read_ids(self, ids);
    for (Py_ssize_t k = 0; k < count; k++)
        if (self->pending[self->order[k]] || chosen[self->order[k]]++) return -1;
    return count;
}

/* `actions` has a row for each of the `count` envs in `order`, or `by_env` one for every env. */
static int copy_actions(Kernel *self, PyObject *actions, PyObject *target, Py_ssize_t count,
                        int by_env) {
    Py_buffer from, to;
    Py_ssize_t size = self->rows.size;
    int fits = 0;
    if (Py_TYPE(actions) != Py_TYPE(self->everyone) || !view_of(actions, &from, 0)) return 0;
    if (view_of(target, &to, PyBUF_WRITABLE)) {
        fits = rows_alike(&from, 1, &to, 1) && to.shape[0] == size &&
               from.shape[0] == (by_env ? size : count);
        for (Py_ssize_t k = 0, bytes = to.len / size; fits && k < count; k++)
            memcpy((char *)to.buf + self->order[k] * bytes,
                   (char *)from.buf + (by_env ? self->order[k] : k) * bytes, bytes);
        PyBuffer_Release(&to);
    }
    PyBuffer_Release(&from);
    return fits;
}

static int call_with(PyObject *object, PyObject *method, PyObject *argument) {
    PyObject *result = PyObject_CallMethodObjArgs(object, method, argument, NULL);
    Py_XDECREF(result);
    return result != NULL;
}

/* `Handle.post`, for the step of those of its envs that are chosen. `command` has room for them. */
static int post(PyObject *handle, PyObject *line, Command *command, const uint8_t *chosen) {
    PyObject *unsent = PyTuple_GetItem(line, 3), *backlog = PyTuple_GetItem(line, 4);
    if (!backlog) return 0;
    if (chosen) {
        Py_ssize_t start = PyLong_AsSsize_t(PyTuple_GetItem(line, 1));
        command->size = PyLong_AsSsize_t(PyTuple_GetItem(line, 2)) - start;
        if (!memchr(memcpy(command + 1, chosen + start, command->size), 1, command->size)) return 1;
    }
    Py_ssize_t size = sizeof *command + command->size, sent = 0;
    if (!PyObject_Size(unsent))
        sent = send(PyLong_AsLong(PyTuple_GetItem(line, 0)), command, size, MSG_NOSIGNAL);
    if (sent == size) return 1;
    PyObject *rest = Py_BuildValue("y#[n]", (char *)command, size, sent < 0 ? 0 : sent);
    int queued = rest && call_with(backlog, ADD, handle) && call_with(unsent, APPEND, rest);
    Py_XDECREF(rest);
    return queued;
}

/* submit(ids, actions, (region, its rows), handles) */
static PyObject *submit(Kernel *self, PyObject *const *args, Py_ssize_t given) {
    PyObject *target = takes(4, given) ? PyTuple_GetItem(args[2], 1) : NULL, *handles = args[3];
    if (!target) return NULL;
    uint8_t *chosen = self->flags;
    Py_ssize_t size = self->rows.size, count = choose(self, args[0], chosen);
    if (count < 0 || !copy_actions(self, args[1], target, count, args[0] == Py_None)) {
        PyErr_Clear();
        return Py_NewRef(Py_False);
    }
    Command *command = PyMem_Malloc(sizeof *command + size);
    if (!command) return PyErr_NoMemory();
    *command = (Command){.region = PyLong_AsLong(PyTuple_GetItem(args[2], 0))};
    for (Py_ssize_t i = 0; i < size; i++) self->pending[i] |= chosen[i];
    /* Envs that are named come with a mask even if they are all, so that they keep their turns. */
    int posted = 1, unnamed = args[0] == self->everyone || (args[0] == Py_None && count == size);
    for (Py_ssize_t k = 0; posted && k < PyList_Size(handles); k++) {
        PyObject *handle = PyList_GetItem(handles, k), *line = PyObject_GetAttr(handle, LINE);
        posted = line && post(handle, line, command, unnamed ? NULL : chosen);
        Py_XDECREF(line);
    }
    PyMem_Free(command);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_True);
}

static Py_ssize_t count_both(const uint8_t *a, const uint8_t *b, Py_ssize_t size) {
    Py_ssize_t count = 0;
    for (Py_ssize_t i = 0; i < size; i++) count += a[i] & b[i];
    return count;
}

static double number_in(PyObject *quorum, PyObject *name, double if_none) {
    PyObject *value = PyErr_Occurred() ? NULL : PyObject_GetAttr(quorum, name);
    double number = value && value != Py_None ? PyFloat_AsDouble(value) : if_none;
    Py_XDECREF(value);
    return number;
}

/* ready(quorum, the wake-up socket, deadline): sleep until the quorum's `leave` and `at_least`
 * are met. False if there are replies to read, or its patience or the deadline has run out. */
static PyObject *ready(Kernel *self, PyObject *const *args, Py_ssize_t given) {
    Rows *rows = &self->rows;
    Py_ssize_t size = rows->size;
    uint8_t *awaited = self->flags;
    PyObject *among = takes(3, given) ? PyObject_GetAttr(args[0], AMONG) : NULL;
    int read = among && read_mask(among, size, awaited), some = among != Py_None;
    Py_XDECREF(among);
    if (!read) return NULL;
    struct pollfd wake_up = {PyLong_AsLong(args[1]), POLLIN};
    double deadline = PyFloat_AsDouble(args[2]), patience = number_in(args[0], PATIENCE, 0);
    double needed = fmax(count_both(self->pending, awaited, size) - number_in(args[0], LEAVE, size),
                         number_in(args[0], AT_LEAST, 0));
    if (PyErr_Occurred()) return NULL;

    if ((*rows->some_awaited = some)) memcpy(rows->awaited, awaited, size);
    *rows->needed = ceil(fmin(needed, size + 1));
    *rows->slack = count_both(self->pending, self->pending, size) - *rows->needed;
    fence();
    double now = monotonic(), until = fmin(now + patience, deadline);
    int awake = enough_done(rows);
    if (awake) *rows->slack = -1; /* or the next result would wake us for nothing */
    while (!awake && now < until) {
        char bytes[256];
        Py_BEGIN_ALLOW_THREADS
        awake = poll(&wake_up, 1, ceil(1e3 * (until - now))) < 1 ||
                recv(wake_up.fd, bytes, sizeof bytes, MSG_DONTWAIT) < 1;
        Py_END_ALLOW_THREADS
        awake |= *rows->replies || enough_done(rows); /* else that wake-up was for an earlier call */
        now = monotonic();
    }
    Py_DECREF(look(self, NULL));
    return PyBool_FromLong(count_both(self->finished, awaited, size) >= needed && !*rows->replies &&
                           now < deadline);
}

static void *hold_array(Kernel *self, const char *name, Py_ssize_t bytes, PyObject **array) {
    void *memory = hold(&self->rows, self->plain, name, bytes);
    if (array && memory) *array = self->rows.held[self->rows.holding - 1].obj;
    return memory;
}

/* Kernel(tracker, rows, first_column, has_heads, numpy.empty, numpy.dtype(object)) */
static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Kernel *self = (Kernel *)PyType_GenericAlloc(type, 0);
    PyObject *rows;
    int has_heads;
    if (!self) return NULL;
    self->given = Py_NewRef(args);
    if (PyArg_ParseTuple(args, "OOOpOO", &self->plain, &rows, &self->first_column, &has_heads,
                         &self->empty, &self->object_dtype)) {
        hold_rows(&self->rows, rows);
        Py_ssize_t size = self->rows.size;
        self->pending = hold_array(self, "pending", size, NULL);
        self->finished = hold_array(self, "finished", size, NULL);
        self->flags = hold_array(self, "flags", FLAGS * size, &self->flags_array);
        self->rewards = hold_array(self, "rewards", 8 * size, &self->rewards_array);
        self->order = hold_array(self, "order", 8 * size, &self->order_array);
        self->block_starts = has_heads ? hold_array(self, "block_starts", 8 * size, NULL) : NULL;
        hold_array(self, "everyone", 8 * size, &self->everyone);
    }
    if (PyErr_Occurred()) Py_CLEAR(self);
    return (PyObject *)self;
}

static void destroy(Kernel *self) {
    Py_DECREF(self->given);
    free_with_rows((PyObject *)self, &self->rows);
}

#define METHOD(name, arguments) {#name, (void *)name, arguments}
static PyMethodDef methods[] = {
    METHOD(look, METH_NOARGS),     METHOD(take, METH_O),          METHOD(in_order, METH_O),
    METHOD(finals, METH_FASTCALL), METHOD(submit, METH_FASTCALL), METHOD(ready, METH_FASTCALL),
    {NULL}};
static PyType_Slot slots[] = {
    {Py_tp_new, create}, {Py_tp_dealloc, destroy}, {Py_tp_methods, methods}, {0}};
static PyType_Spec spec = {"_tracker_kernel.Kernel", sizeof(Kernel), 0, Py_TPFLAGS_DEFAULT, slots};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_tracker_kernel", NULL, -1};

PyMODINIT_FUNC PyInit__tracker_kernel(void) {
    int named = NAME(ADD, "add") && NAME(AMONG, "among") && NAME(APPEND, "append") &&
                NAME(AT_LEAST, "at_least") && NAME(COPY, "copy") && NAME(LEAVE, "leave") &&
                NAME(LINE, "line") && NAME(PATIENCE, "patience");
    return named ? module_with(&module, &spec) : NULL;
}
