/* Load a ROM without ALE's table for colour averaging. That table is nine tenths of a load's time
 * and memory, and ALE makes it whether or not averaging is on. Our envs never average.
 *
 * ALE's Linux wheel calls the function that makes it through a slot which the dynamic linker fills
 * in. We put a function of our own in that slot. It calls ALE's, except in a thread that has
 * announced one of our loads, so every other emulator in the process gets its table as before. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

static _Thread_local int is_skipping;
static void (*make_table)(void *);

#if defined(__linux__) && (defined(__x86_64__) || defined(__aarch64__))
#include <dlfcn.h>
#include <link.h>
#include <string.h>

static const char FUNCTION[] = "_ZN3ale13PhosphorBlend18makeAveragePaletteEv";

static void make_table_unless_skipping(void *blend) {
    if (!is_skipping) make_table(blend);
}

/* NULL if the library does not call the function through a slot that stays writable. */
static void **find_slot(const struct link_map *library) {
    const ElfW(Rela) *slots = NULL;
    const ElfW(Sym) *symbols = NULL;
    const char *names = NULL;
    size_t bytes = 0;
    for (const ElfW(Dyn) *entry = library->l_ld; entry->d_tag != DT_NULL; entry++) {
        ElfW(Addr) value = entry->d_un.d_ptr;
        /* glibc has added the library's address to these entries, and musl has not. */
        void *address = (void *)(value < library->l_addr ? value + library->l_addr : value);
        if (entry->d_tag == DT_JMPREL) slots = address;
        if (entry->d_tag == DT_SYMTAB) symbols = address;
        if (entry->d_tag == DT_STRTAB) names = address;
        if (entry->d_tag == DT_PLTRELSZ) bytes = value;
        if (entry->d_tag == DT_BIND_NOW || (entry->d_tag == DT_FLAGS && value & DF_BIND_NOW) ||
            (entry->d_tag == DT_FLAGS_1 && value & DF_1_NOW))
            return NULL;
    }
    for (size_t k = 0; slots && symbols && names && k < bytes / sizeof *slots; k++)
        if (!strcmp(names + symbols[ELF64_R_SYM(slots[k].r_info)].st_name, FUNCTION))
            return (void **)(library->l_addr + slots[k].r_offset);
    return NULL;
}

static void take_slot(const char *path) {
    void *handle = dlopen(path, RTLD_NOW | RTLD_NOLOAD), **slot;
    struct link_map *library;
    if (!handle || dlinfo(handle, RTLD_DI_LINKMAP, &library) || !(slot = find_slot(library))) return;
    if ((make_table = dlsym(handle, FUNCTION))) *slot = make_table_unless_skipping;
}
#else
static void take_slot(const char *path) {}
#endif

/* install(the path of ALE's extension module, as bytes): whether loads can skip the table. */
static PyObject *install(PyObject *self, PyObject *args) {
    const char *path;
    if (!PyArg_ParseTuple(args, "y", &path)) return NULL;
    if (!make_table) take_slot(path);
    return PyBool_FromLong(make_table != NULL);
}

/* skip(flag): for the loads that this thread makes from now on. */
static PyObject *skip(PyObject *self, PyObject *flag) {
    is_skipping = flag == Py_True;
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"install", install, METH_VARARGS, NULL}, {"skip", skip, METH_O, NULL}, {NULL}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_quick_load", NULL, -1, methods};
PyMODINIT_FUNC PyInit__quick_load(void) { return PyModule_Create(&module); }
