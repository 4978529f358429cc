/* The optional fast path of a worker: `JobLoop.run`, the writing of a step that is plain, and a
 * loop for a worker that has only one env. */
#include "../shared/rows.h"
#include <sys/socket.h>

typedef struct {
    PyObject_HEAD
    Rows rows;
    PyObject *leaves; /* for each leaf of the observation, its path and its column */
    PyObject *ndarray;
} Kernel;

static PyObject *COPY, *DTYPE, *ENV_ID, *HAS_TURN, *LATEST, *POPLEFT, *SHAPE, *UNSHARED, *WRITE;

/* -1 after an error. */
static Py_ssize_t env_index(const Rows *rows, PyObject *number) {
    Py_ssize_t i = number ? PyLong_AsSsize_t(number) : -1;
    if (i >= 0 && i < rows->size) return i;
    if (!PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "There is no such env.");
    return -1;
}

static PyObject *take_error(void) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return error;
}

/* 1 if the job has a result, 0 if not, and -1 if its fault must stop the loop. */
static int run_job(PyObject *env_id, PyObject *method, PyObject *argument, PyObject *report_fault) {
    PyObject *result = argument ? PyObject_CallFunctionObjArgs(method, argument, NULL) : NULL;
    if (!result) {
        PyObject *error = take_error();
        result = PyObject_CallFunctionObjArgs(report_fault, env_id, error, NULL);
        Py_DECREF(error);
    }
    int outcome = result ? result == Py_True : -1;
    Py_XDECREF(result);
    return outcome;
}

/* Give the env's rows to the parent, and wake it if it has enough. 0 after an error. */
static int finish(Rows *rows, Py_ssize_t i, double began, double now, Py_ssize_t jobs_left,
                  PyObject *wake) {
    rows->since[i] = 0.0, rows->seconds[i] = now - began, rows->finished_at[i] = now;
    __atomic_store_n(&rows->done[i], 1, __ATOMIC_RELEASE);
    if (jobs_left > *rows->slack || (fence(), !enough_done(rows))) return 1;
    *rows->slack = -1;
    PyObject *woken = PyObject_CallNoArgs(wake);
    Py_XDECREF(woken);
    return woken != NULL;
}

static int has_turn(PyObject *thread) {
    PyObject *turn = PyObject_GetAttr(thread, HAS_TURN);
    Py_XDECREF(turn);
    return turn == Py_True;
}

/* run(thread, jobs, only_one, wake, report_fault) */
static PyObject *run(Kernel *self, PyObject *const *args, Py_ssize_t count) {
    if (!takes(5, count)) return NULL;
    PyObject *thread = args[0], *jobs = args[1], *wake = args[3], *report_fault = args[4];
    Rows *rows = &self->rows;
    double now = monotonic(), began = now;
    while (PyObject_Size(jobs) > 0) {
        PyObject *job = PyObject_CallMethodObjArgs(jobs, POPLEFT, NULL);
        Py_ssize_t i = job ? env_index(rows, PyTuple_GetItem(job, 0)) : -1;
        int outcome = -1;
        if (i >= 0 && !PyObject_SetAttr(thread, ENV_ID, PyTuple_GetItem(job, 0))) {
            rows->since[i] = began = now;
            outcome = run_job(PyTuple_GetItem(job, 0), PyTuple_GetItem(job, 1),
                              PyTuple_GetItem(job, 2), report_fault);
        }
        Py_XDECREF(job);
        if (outcome < 0) return NULL;
        now = monotonic();
        if (outcome && !finish(rows, i, began, now, PyObject_Size(jobs), wake)) return NULL;
        if (args[2] == Py_True || *rows->closing || !has_turn(thread)) break;
    }
    return PyErr_Occurred() ? NULL : PyFloat_FromDouble(now - began);
}

/* A private copy of the one action in this region. NULL after an error. */
static PyObject *action_in(Kernel *self, PyObject *regions, uint32_t region) {
    PyObject *number = PyLong_FromLong(region), *row = PyObject_GetItem(regions, number);
    PyObject *action = row ? PySequence_GetItem(row, 0) : NULL;
    Py_XDECREF(number);
    Py_XDECREF(row);
    if (!action || (PyObject *)Py_TYPE(action) != self->ndarray) return action;
    PyObject *copy = PyObject_CallMethodObjArgs(action, COPY, NULL);
    Py_DECREF(action);
    return copy;
}

/* step_alone(commands, ticket, env_id, step, regions, wake, report_fault): see `JobLoop`. */
static PyObject *step_alone(Kernel *self, PyObject *args) {
    int commands;
    unsigned long long ticket;
    PyObject *env_id, *step, *regions, *wake, *report_fault;
    if (!PyArg_ParseTuple(args, "iKOOOOO", &commands, &ticket, &env_id, &step, &regions, &wake,
                          &report_fault))
        return NULL;
    Rows *rows = &self->rows;
    Py_ssize_t i = env_index(rows, env_id), size;
    if (i < 0) return NULL;
    struct { Command command; char chosen[8]; } data;
    const Command *command = &data.command;
    for (int outcome = 1; outcome;) {
        Py_BEGIN_ALLOW_THREADS
        size = recv(commands, &data, sizeof data, 0);
        Py_END_ALLOW_THREADS
        int is_one_step = size >= (Py_ssize_t)sizeof *command && command->region &&
                          !command->horizon && (size_t)size == sizeof *command + command->size;
        if (!is_one_step || *rows->closing || (command->ticket && command->ticket == ticket))
            return Py_BuildValue("Ky#", ticket, (char *)&data, size < 0 ? 0 : size);
        ticket = command->ticket ? command->ticket : ticket;
        double began = rows->since[i] = monotonic();
        PyObject *action = action_in(self, regions, command->region);
        outcome = run_job(env_id, step, action, report_fault);
        Py_XDECREF(action);
        if (outcome < 0 || (outcome && !finish(rows, i, began, monotonic(), 0, wake))) return NULL;
    }
    return Py_BuildValue("Ky", ticket, "");
}

/* The functions below return 0 for whatever is not plain, and may leave an error to clear. */

static int write_leaf(Kernel *self, PyObject *leaf, Py_ssize_t row, PyObject *observation) {
    PyObject *path = PyTuple_GetItem(leaf, 0), *value = Py_NewRef(observation);
    for (Py_ssize_t k = 0; value && k < PyTuple_Size(path); k++) {
        PyObject *inner = PyObject_GetItem(value, PyTuple_GetItem(path, k));
        Py_DECREF(value);
        value = inner;
    }
    Py_buffer from, to;
    int fits = 0;
    if (value && (PyObject *)Py_TYPE(value) == self->ndarray && view_of(value, &from, 0)) {
        if (view_of(PyTuple_GetItem(leaf, 1), &to, PyBUF_WRITABLE)) {
            char *target = (char *)to.buf + row * from.len;
            fits = rows_alike(&from, 0, &to, 1) && row < to.shape[0];
            if (fits && target != from.buf) memmove(target, from.buf, from.len);
            PyBuffer_Release(&to);
        }
        PyBuffer_Release(&from);
    }
    Py_XDECREF(value);
    return fits;
}

static int attribute_is(PyObject *object, PyObject *name, PyObject *expected) {
    PyObject *value = PyObject_GetAttr(object, name);
    int same = value && PyObject_RichCompareBool(value, expected, Py_EQ) == 1;
    Py_XDECREF(value);
    return same;
}

/* `layout` is that of shared/infos.py. `*next` counts the columns that have been written. */
static int write_fields(PyObject *info, PyObject *layout, PyObject *columns, Py_ssize_t *next,
                        PyObject *record) {
    PyObject *key, *value;
    Py_ssize_t at = 0, k = 0;
    int fits = PyDict_CheckExact(info) && PyDict_Size(info) == PyTuple_Size(layout);
    while (fits && PyDict_Next(info, &at, &key, &value)) {
        PyObject *field = PyTuple_GetItem(layout, k++);
        PyObject *detail = field ? PyTuple_GetItem(field, 2) : NULL;
        if (!detail || PyTuple_GetItem(field, 1) != (PyObject *)Py_TYPE(value)) return 0;
        Py_INCREF(value);
        fits = PyObject_RichCompareBool(key, PyTuple_GetItem(field, 0), Py_EQ) == 1;
        if (fits && PyDict_CheckExact(value)) {
            fits = write_fields(value, detail, columns, next, record);
        } else if (fits) {
            PyObject *column = PyList_GetItem(columns, (*next)++);
            fits = column &&
                   (detail == Py_None || (attribute_is(value, DTYPE, PyTuple_GetItem(detail, 0)) &&
                                          attribute_is(value, SHAPE, PyTuple_GetItem(detail, 1)))) &&
                   !PyObject_SetItem(column, record, value);
        }
        Py_DECREF(value);
    }
    return fits;
}

/* The number of the writer's latest schema, if the info has its layout and is now in it. */
static long write_as_latest(PyObject *writer, PyObject *record, PyObject *info) {
    PyObject *latest = PyObject_GetAttr(writer, LATEST);
    PyObject *layout = latest ? PyTuple_GetItem(latest, 2) : NULL;
    Py_ssize_t next = 0;
    int fits = layout && write_fields(info, layout, PyTuple_GetItem(latest, 1), &next, record);
    long number = fits ? PyLong_AsLong(PyTuple_GetItem(latest, 0)) : 0;
    Py_XDECREF(latest);
    return number;
}

static int write_outcome(Kernel *self, Py_ssize_t i, PyObject *result) {
    if (!PyTuple_CheckExact(result) || PyTuple_Size(result) != 5) return 0;
    if (PyObject_IsTrue(PyTuple_GetItem(result, 2)) || PyObject_IsTrue(PyTuple_GetItem(result, 3)))
        return 0;
    self->rows.reward[i] = PyFloat_AsDouble(PyTuple_GetItem(result, 1));
    self->rows.steps[i] = 1;
    PyObject *observation = PyTuple_GetItem(result, 0);
    int fits = !PyErr_Occurred();
    for (Py_ssize_t k = 0; fits && k < PyTuple_Size(self->leaves); k++)
        fits = write_leaf(self, PyTuple_GetItem(self->leaves, k), self->rows.shown[i] ^ 1, observation);
    return fits;
}

/* Whether the writer still holds an earlier info of this env, which only its `write` forgets. */
static int holds_unshared(PyObject *writer, PyObject *record) {
    PyObject *unshared = PyObject_GetAttr(writer, UNSHARED);
    int holds = !unshared || PyDict_Contains(unshared, record);
    Py_XDECREF(unshared);
    return holds;
}

/* write_step(env_id, result, info_writer): False if it ends an episode, or needs converting. */
static PyObject *write_step(Kernel *self, PyObject *const *args, Py_ssize_t count) {
    Py_ssize_t i = takes(3, count) ? env_index(&self->rows, args[0]) : -1;
    if (i < 0) return NULL;
    if (!write_outcome(self, i, args[1])) {
        PyErr_Clear();
        return Py_NewRef(Py_False);
    }
    PyObject *info = PyTuple_GetItem(args[1], 4);
    int empty = PyDict_CheckExact(info) && !PyDict_Size(info);
    self->rows.schema[i] = empty ? 0 : write_as_latest(args[2], args[0], info);
    if (empty ? holds_unshared(args[2], args[0]) : !self->rows.schema[i]) {
        PyErr_Clear();
        PyObject *written = PyObject_CallMethodObjArgs(args[2], WRITE, args[0], info, NULL);
        if (!written) return NULL;
        Py_DECREF(written);
    }
    self->rows.episode_return[i] += self->rows.reward[i], self->rows.episode_length[i]++;
    return Py_NewRef(Py_True);
}

/* Kernel(rows, leaves, ndarray) */
static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *rows, *leaves, *ndarray;
    if (!PyArg_ParseTuple(args, "OO!O", &rows, &PyTuple_Type, &leaves, &ndarray)) return NULL;
    Kernel *self = (Kernel *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->leaves = Py_NewRef(leaves), self->ndarray = Py_NewRef(ndarray);
    hold_rows(&self->rows, rows);
    if (PyErr_Occurred()) Py_CLEAR(self);
    return (PyObject *)self;
}

static void destroy(Kernel *self) {
    Py_DECREF(self->leaves);
    Py_DECREF(self->ndarray);
    free_with_rows((PyObject *)self, &self->rows);
}

static PyMethodDef methods[] = {{"run", (void *)run, METH_FASTCALL},
                                {"step_alone", (void *)step_alone, METH_VARARGS},
                                {"write_step", (void *)write_step, METH_FASTCALL},
                                {NULL}};
static PyType_Slot slots[] = {
    {Py_tp_new, create}, {Py_tp_dealloc, destroy}, {Py_tp_methods, methods}, {0}};
static PyType_Spec spec = {"_job_kernel.Kernel", sizeof(Kernel), 0, Py_TPFLAGS_DEFAULT, slots};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_job_kernel", NULL, -1};

PyMODINIT_FUNC PyInit__job_kernel(void) {
    int named = NAME(DTYPE, "dtype") && NAME(ENV_ID, "env_id") && NAME(HAS_TURN, "has_turn") &&
                NAME(LATEST, "latest") && NAME(POPLEFT, "popleft") && NAME(SHAPE, "shape") &&
                NAME(WRITE, "write") && NAME(COPY, "copy") && NAME(UNSHARED, "unshared");
    return named ? module_with(&module, &spec) : NULL;
}
