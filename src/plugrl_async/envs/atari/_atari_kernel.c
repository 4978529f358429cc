/* The optional fast path of frames.py. Its arithmetic is in the order that OpenCV's
 * INTER_AREA and each style's grayscale use, because the result must be the same to the bit. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdint.h>
#include <string.h>

enum { MAX_SIDE = 160, MAX_WIDTH = 320 };
enum { PLUGRL, SB3, GYMNASIUM }; /* in the order of Style */
typedef struct { int32_t target, source; float weight; } Tap;
typedef struct { float c[4]; } Colour; /* red, green, blue, known */
typedef struct { int32_t start, stop; } Span; /* of columns; empty if stop is 0 */

static void widen(Span *span, Span more) {
    if (!more.stop) return;
    if (!span->stop || more.start < span->start) span->start = more.start;
    if (more.stop > span->stop) span->stop = more.stop;
}

static PyObject *finish(Py_buffer *buffers, int count, int fits, PyObject *result) {
    while (count--) PyBuffer_Release(&buffers[count]);
    if (fits) return Py_NewRef(result);
    PyErr_SetString(PyExc_ValueError, "the buffers do not fit one another");
    return NULL;
}

/* keep(screen, kept, dirty, palette): copy what has changed, and add it to each row's dirty span.
 * Returns whether the palette knows all its colours. */
static PyObject *keep(PyObject *self, PyObject *args) {
    Py_buffer b[4];
    if (!PyArg_ParseTuple(args, "y*w*w*y*", &b[0], &b[1], &b[2], &b[3])) return NULL;
    Py_ssize_t height = b[2].len / sizeof(Span), width = height ? b[0].len / height : 0;
    int fits = b[0].len == b[1].len && b[3].len == 256 * sizeof(Colour), known = 1;
    const Colour *palette = b[3].buf;
    for (Py_ssize_t y = 0; fits && y < height; y++) {
        const uint8_t *now = (uint8_t *)b[0].buf + y * width;
        uint8_t *before = (uint8_t *)b[1].buf + y * width;
        if (!memcmp(now, before, width)) continue;
        Span changed = {0, width};
        while (now[changed.start] == before[changed.start]) changed.start++;
        while (now[changed.stop - 1] == before[changed.stop - 1]) changed.stop--;
        for (int x = changed.start; x < changed.stop; x++) known &= palette[now[x]].c[3] != 0;
        memcpy(before, now, width);
        widen((Span *)b[2].buf + y, changed);
    }
    return finish(b, 4, fits, known ? Py_True : Py_False);
}

/* Their sources and targets must be in range, and in order. */
static int taps_fit(const Py_buffer *buffer, Py_ssize_t size, Py_ssize_t side) {
    const Tap *taps = buffer->buf;
    int fit = 1;
    for (size_t k = 0; k < buffer->len / sizeof(Tap); k++) {
        fit &= (uint32_t)taps[k].target < side && (uint32_t)taps[k].source < size;
        fit &= !k || (taps[k].target >= taps[k - 1].target && taps[k].source >= taps[k - 1].source);
    }
    return fit;
}

/* All taps of the target pixels that these source columns have a share in. */
static Span taps_over(const Tap *taps, int count, Span columns) {
    int start = 0, stop = count;
    while (start < stop && taps[start].source < columns.start) start++;
    while (start < stop && taps[stop - 1].source >= columns.stop) stop--;
    if (start == stop) return (Span){0, 0};
    while (start && taps[start - 1].target == taps[start].target) start--;
    while (stop < count && taps[stop].target == taps[stop - 1].target) stop++;
    return (Span){start, stop};
}

/* Fills `out` from the first tap's target to the last one's. */
static void shrink_row(const uint8_t *first, const uint8_t *second, const Colour *palette,
                       const Tap *taps, int count, int style, Colour *out) {
    Colour brightest[MAX_WIDTH];
    Tap left = taps[0], right = taps[count - 1];
    for (int x = left.source; x <= right.source; x++) {
        Colour a = palette[first[x]], b = palette[second[x]];
        for (int c = 0; c < 4; c++) brightest[x].c[c] = a.c[c] > b.c[c] ? a.c[c] : b.c[c];
    }
    for (int x = left.source; style == SB3 && x <= right.source; x++) {
        float *c = brightest[x].c; /* OpenCV's gray, in fixed point */
        c[0] = ((int)c[0] * 9798 + (int)c[1] * 19235 + (int)c[2] * 3735 + 16384) >> 15;
    }
    memset(out + left.target, 0, (right.target + 1 - left.target) * sizeof(Colour));
    for (int k = 0; k < count; k++) {
        Colour sum = out[taps[k].target], add = brightest[taps[k].source];
        float weight = taps[k].weight;
        for (int c = 0; c < 4; c++) sum.c[c] += add.c[c] * weight;
        out[taps[k].target] = sum;
    }
}

/* Round half to even, as OpenCV does, without a call into libm. */
static inline float nearest(float value) {
    volatile float shifted = value + 12582912.0f;
    return shifted - 12582912.0f;
}

/* shrink(screens, dirty, palette, across, down, frame, style): redo the frame's pixels that have
 * a dirty source, and empty the spans. */
static PyObject *shrink(PyObject *self, PyObject *args) {
    Py_buffer b[6];
    int style;
    if (!PyArg_ParseTuple(args, "y*w*y*y*y*w*i", &b[0], &b[1], &b[2], &b[3], &b[4], &b[5], &style))
        return NULL;
    Py_ssize_t height = b[1].len / sizeof(Span), width = height ? b[0].len / height / 2 : 0, side = 0;
    while (side < MAX_SIDE && side * side < b[5].len) side++;
    int fits = width <= MAX_WIDTH && b[2].len == 256 * sizeof(Colour) && b[5].len == side * side &&
               taps_fit(&b[3], width, side) && taps_fit(&b[4], height, side);
    const uint8_t *screens = b[0].buf;
    Span *dirty = b[1].buf, ready = {0, 0}; /* the taps that `row` was made with */
    uint8_t *frame = b[5].buf;
    const Tap *across = b[3].buf, *down = b[4].buf;
    Py_ssize_t count = b[4].len / sizeof(Tap), end, ready_source = -1;
    Colour row[MAX_SIDE], sum[MAX_SIDE];
    for (Py_ssize_t start = 0; fits && start < count; start = end) {
        Span changed = {0, 0};
        for (end = start; end < count && down[end].target == down[start].target; end++)
            widen(&changed, dirty[down[end].source]);
        Span taps = changed.stop ? taps_over(across, b[3].len / sizeof(Tap), changed) : changed;
        if (!taps.stop) continue;
        int left = across[taps.start].target, right = across[taps.stop - 1].target;
        memset(sum + left, 0, (right + 1 - left) * sizeof(Colour));
        for (Py_ssize_t k = start; k < end; k++) {
            const uint8_t *source = screens + down[k].source * width;
            if (ready_source != down[k].source || taps.start < ready.start || taps.stop > ready.stop) {
                shrink_row(source, source + height * width, b[2].buf, across + taps.start,
                           taps.stop - taps.start, style, row);
                ready_source = down[k].source, ready = taps;
            }
            for (int x = left; x <= right; x++)
                for (int c = 0; c < 4; c++) sum[x].c[c] += row[x].c[c] * down[k].weight;
        }
        for (int x = left; x <= right; x++) {
            const float *c = sum[x].c;
            double gray = nearest(c[0]);
            if (style == PLUGRL)
                gray = gray * 0.2125 + nearest(c[1]) * 0.7154 + nearest(c[2]) * 0.0721;
            frame[down[start].target * side + x] = (uint8_t)gray;
        }
    }
    if (fits) memset(dirty, 0, height * sizeof(Span));
    return finish(b, 6, fits, Py_None);
}

static PyMethodDef methods[] = {
    {"keep", keep, METH_VARARGS, NULL}, {"shrink", shrink, METH_VARARGS, NULL}, {NULL}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_atari_kernel", NULL, -1, methods};
PyMODINIT_FUNC PyInit__atari_kernel(void) { return PyModule_Create(&module); }
