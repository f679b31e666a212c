/* An extension with each way to lose memory, and its healthy twin. */
#include <Python.h>
#include <string.h>

static void *volatile latest;

__attribute__((noinline)) void fill_scratch(size_t size) {
    latest = malloc(size);
    memset(latest, 1, size);
}

static PyObject *scratch(PyObject *module, PyObject *args) {
    int size, frees;
    if (!PyArg_ParseTuple(args, "ip", &size, &frees)) return NULL;
    fill_scratch(size);
    if (frees) free(latest);
    Py_RETURN_NONE;
}

static PyObject *look_at(PyObject *module, PyObject *args) {
    PyObject *object;
    int releases;
    if (!PyArg_ParseTuple(args, "Op", &object, &releases)) return NULL;
    if (!releases) Py_INCREF(object);
    Py_RETURN_NONE;
}

static PyObject *labels(PyObject *module, PyObject *args) {
    int count, releases;
    if (!PyArg_ParseTuple(args, "ip", &count, &releases)) return NULL;
    while (count--) {
        PyObject *label = PyBytes_FromStringAndSize(NULL, 127); /* 160 bytes with its header */
        if (releases) Py_XDECREF(label);
    }
    Py_RETURN_NONE;
}

/* A Handle has a reference that the collector is not shown. A document is one with data; an element holds it. */
typedef struct {
    PyObject_HEAD
    PyObject *target;
    void *data;
} Handle;

static PyObject *handle_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *target;
    int size = 0;
    if (!PyArg_ParseTuple(args, "O|i", &target, &size)) return NULL;
    Handle *self = (Handle *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->target = Py_NewRef(target);
    self->data = size ? memset(malloc(size), 1, size) : NULL;
    return (PyObject *)self;
}

static void handle_dealloc(PyObject *self) {
    Py_DECREF(((Handle *)self)->target);
    free(((Handle *)self)->data);
    Py_TYPE(self)->tp_free(self);
}

static PyTypeObject HandleType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "leaky.Handle",
    .tp_basicsize = sizeof(Handle),
    .tp_new = handle_new,
    .tp_dealloc = handle_dealloc,
};

static PyMethodDef functions[] = {
    {"scratch", scratch, METH_VARARGS, NULL},
    {"look_at", look_at, METH_VARARGS, NULL},
    {"labels", labels, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "leaky", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit_leaky(void) {
    PyObject *module = PyModule_Create(&definition);
    if (!module || PyModule_AddType(module, &HandleType) || PyModule_AddStringConstant(module, "__version__", "1.2"))
        return NULL;
    return module;
}
