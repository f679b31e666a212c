/* A breadth-first walk of the heap into flat arrays. walk.py states the contract, and is the same in Python.
 *
 * It uses the stable ABI only. Other threads may run whenever we call Python, so children are first taken in
 * one go, and only then looked at. Taking those of many nodes at once also lets memory be fetched ahead.
 */
#define Py_LIMITED_API 0x030A0000
#include <Python.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { NUMBER, INT, TEXT, BYTES, LEAF, FIELDS, ITEMS, LIST, TUPLE, SET, DICT }; /* kinds.Mode */
enum { SMALL_ATOM = 256, FIELD_LABELS = 32, OWN_DICT = 65, TUPLE_LABELS = 8, KEY_ROOM = 128, DEEPEST = 64, BATCH = 128 };
#ifdef __GNUC__
#define FETCH(address) __builtin_prefetch(address)
#else
#define FETCH(address) (void)0
#endif
#define KEY_BIT 0x80000000u
#define GRAIN (sizeof(void *) == 8 ? 4 : 3) /* no two objects start within 2**GRAIN bytes */
#define PAGE 16                            /* a page of the visited set has 2**PAGE bits */

typedef struct { int32_t parent, signature, kind, length; int64_t size; } Node;
typedef struct { int32_t parent; uint32_t label; int32_t group, target, room, depth; } Signature;
typedef struct { int64_t count, size, length; } Total;
typedef struct { int32_t number, group, mode, tier, size, unit, least, dict_at; PyObject *measure, *hidden; traverseproc traverse; inquiry is_gc; } Kind;
typedef struct { PyObject *obj; uint32_t label; int32_t holder; } Child;
typedef struct { PyObject *bytes; char *data; Py_ssize_t used, capacity, hint; } Array;
typedef struct { struct { uintptr_t key; void *value; } *slots; size_t mask, used; } Map;

enum { NODES, SOURCES, TARGETS, TOTALS, KINDS, OBJECTS, CHILDREN, SIGNATURES, ARRAYS };

typedef struct {
    PyObject_HEAD
    Array arrays[ARRAYS];
    int32_t *index, guess; /* a hash table of signatures, and the one that probably comes next */
    size_t index_mask;
    Map pages, kinds;
    PyObject *classify, *wanted, *kept;
    Py_ssize_t limit;
    int32_t holder; /* the node whose children are being taken */
} Walker;

#define ITEMS_OF(w, which, type) ((type *)(w)->arrays[which].data)
#define OBJECT(w, node) ITEMS_OF(w, OBJECTS, PyObject *)[node]
#define COUNT_OF(w, which, type) ((w)->arrays[which].used / (Py_ssize_t)sizeof(type))

/* The arrays are bytearrays, so that numpy can read them where they are. */
static int reserve(Array *array, Py_ssize_t size) {
    Py_ssize_t capacity = size < array->hint ? array->hint : 2 * size + 4096;
    if (!array->bytes && !(array->bytes = PyByteArray_FromStringAndSize(NULL, 0))) return -1;
    if (PyByteArray_Resize(array->bytes, capacity) < 0) return -1;
    array->data = PyByteArray_AsString(array->bytes), array->capacity = capacity;
    return 0;
}

static inline void *push(Array *array, Py_ssize_t size) {
    if (array->used + size > array->capacity && reserve(array, array->used + size) < 0) return NULL;
    array->used += size;
    return array->data + array->used - size;
}

static inline Total *total_at(Array *array, int32_t position) {
    Py_ssize_t missing = ((Py_ssize_t)position + 1) * (Py_ssize_t)sizeof(Total) - array->used;
    if (missing > 0) {
        void *fresh = push(array, missing);
        if (!fresh) return NULL;
        memset(fresh, 0, missing);
    }
    return (Total *)array->data + position;
}

static inline size_t mix(uint64_t key) { return (size_t)((key * 0x9E3779B97F4A7C15u) >> 32); }

static inline size_t probe(const Map *map, uintptr_t key) {
    size_t at = mix(key) & map->mask;
    while (map->slots[at].value && map->slots[at].key != key) at = (at + 1) & map->mask;
    return at;
}

static inline void *map_get(const Map *map, uintptr_t key) { return map->slots ? map->slots[probe(map, key)].value : NULL; }

/* Gives a zeroed block of `size` bytes, which the map owns. */
static void *map_add(Map *map, uintptr_t key, size_t size) {
    if (4 * map->used >= map->mask) {
        Map grown = {NULL, 4 * map->mask | 4095, map->used};
        if (!(grown.slots = calloc(grown.mask + 1, sizeof *grown.slots))) return PyErr_NoMemory();
        for (size_t at = 0; map->slots && at <= map->mask; at++)
            if (map->slots[at].value) grown.slots[probe(&grown, map->slots[at].key)] = map->slots[at];
        free(map->slots);
        *map = grown;
    }
    size_t at = probe(map, key);
    if (!(map->slots[at].value = calloc(1, size))) return PyErr_NoMemory();
    map->slots[at].key = key, map->used++;
    return map->slots[at].value;
}

static void map_clear(Map *map) {
    for (size_t at = 0; map->slots && at <= map->mask; at++) free(map->slots[at].value);
    free(map->slots);
    memset(map, 0, sizeof *map);
}

/* Whether the object was marked, or -1. `to` is its new mark, or -1 to leave it. */
static inline int mark(Walker *w, PyObject *obj, int to) {
    uintptr_t place = (uintptr_t)obj >> GRAIN, bit = place & ((1 << PAGE) - 1);
    uint8_t *page = map_get(&w->pages, place >> PAGE);
    if (!page && !(page = map_add(&w->pages, place >> PAGE, 1 << (PAGE - 3)))) return -1;
    int was = page[bit >> 3] >> (bit & 7) & 1;
    if (to >= 0 && to != was) page[bit >> 3] ^= 1 << (bit & 7);
    return was;
}

static Kind *learn_kind(Walker *w, PyTypeObject *type) {
    Kind found, *kind = NULL;
    PyObject *row = PyObject_CallFunctionObjArgs(w->classify, type, NULL);
    if (row && PyArg_ParseTuple(row, "iiiiiiiiOO", &found.number, &found.group, &found.mode, &found.tier, &found.size,
                                &found.unit, &found.least, &found.dict_at, &found.measure, &found.hidden)
        && PyList_Append(w->kept, row) == 0 && PyList_Append(w->kept, (PyObject *)type) == 0
        && (kind = map_add(&w->kinds, (uintptr_t)type, sizeof found))) {
        int is_traversed = found.mode > LEAF && (PyType_GetFlags(type) & Py_TPFLAGS_HAVE_GC);
        found.traverse = is_traversed ? (traverseproc)PyType_GetSlot(type, Py_tp_traverse) : NULL;
        found.is_gc = (inquiry)PyType_GetSlot(type, Py_tp_is_gc);
        *kind = found;
    }
    Py_XDECREF(row);
    return kind;
}

static inline Kind *kind_of(Walker *w, PyObject *obj) {
    Kind *kind = map_get(&w->kinds, (uintptr_t)Py_TYPE(obj));
    return kind ? kind : learn_kind(w, Py_TYPE(obj));
}

static inline int measure(const Kind *kind, PyObject *obj, Total *own) {
    int asks = kind->mode >= LEAF && kind->measure != Py_None;
    Py_ssize_t length = 0;
    long long size;
    if (kind->mode == INT) {
        long long value = PyLong_AsLongLongAndOverflow(obj, &asks);
        if (!asks && value >= -5 && value <= 256) return *own = (Total){0, 0, 0}, 0; /* never allocated */
    }
    else if (kind->mode == TEXT) asks = (length = PyUnicode_GetLength(obj)) > SMALL_ATOM;
    else if (kind->mode == BYTES || kind->mode == LIST || kind->mode == TUPLE) length = Py_SIZE(obj);
    else if (kind->mode == SET) length = PySet_Size(obj);
    else if (kind->mode == DICT) length = PyDict_Size(obj);
    if (length < 0) return -1;
    size = (long long)kind->unit * length;
    size = kind->size + (length && size < kind->least ? kind->least : size);
    if (asks) {
        PyObject *pair = PyObject_CallFunctionObjArgs(kind->measure, obj, NULL);
        int ok = pair && PyArg_ParseTuple(pair, "nL", &length, &size);
        Py_XDECREF(pair);
        if (!ok) return -1;
    }
    *own = (Total){1, kind->mode < LEAF ? (size + 15) & ~15LL : size, length};
    return 0;
}

static inline int32_t *index_slot(Walker *w, int32_t parent, uint32_t label, int32_t group) {
    const Signature *all = ITEMS_OF(w, SIGNATURES, Signature);
    size_t at = mix(((uint64_t)(uint32_t)parent << 32 | label) + (uint64_t)(uint32_t)group * 0x2545F4914F6CDD1Du);
    for (;; at++) {
        int32_t *slot = &w->index[at & w->index_mask], id = *slot - 1;
        if (id < 0 || (all[id].parent == parent && all[id].label == label && all[id].group == group)) return slot;
    }
}

static int32_t add_signature(Walker *w, Signature signature) {
    int32_t id = (int32_t)COUNT_OF(w, SIGNATURES, Signature);
    if (2 * (size_t)id >= w->index_mask) {
        size_t mask = 4 * w->index_mask | 0xFFFFF;
        int32_t *index = calloc(mask + 1, sizeof *index);
        if (!index) return PyErr_NoMemory(), -1;
        free(w->index);
        w->index = index, w->index_mask = mask;
        const Signature *all = ITEMS_OF(w, SIGNATURES, Signature);
        for (int32_t old = 0; old < id; old++)
            if (all[old].parent >= 0) *index_slot(w, all[old].parent, all[old].label, all[old].group) = old + 1;
    }
    Signature *added = push(&w->arrays[SIGNATURES], sizeof signature);
    if (!added) return -1;
    if (signature.target < 0) signature.target = id;
    *added = signature;
    if (signature.parent >= 0) *index_slot(w, signature.parent, signature.label, signature.group) = id + 1;
    w->guess = id + 1;
    return signature.target;
}

static int32_t extend(Walker *w, int32_t parent, uint32_t label, int32_t group) {
    Signature *all = ITEMS_OF(w, SIGNATURES, Signature), *guess = all + w->guess;
    if (w->guess < COUNT_OF(w, SIGNATURES, Signature) && guess->parent == parent && guess->label == label && guess->group == group)
        return w->guess++, guess->target; /* most of a walk repeats the last one, and this spares a cache miss */
    int32_t known = *index_slot(w, parent, label, group), target = parent;
    if (known) return w->guess = known, all[known - 1].target;
    if (label & KEY_BIT) {
        if (!all[parent].room) return extend(w, parent, 0, group);
        all[parent].room--;
    }
    while (all[target].parent >= 0
           && (label == OWN_DICT || all[target].label != label || all[target].group != group
               || all[all[target].parent].group != all[parent].group))
        target = all[target].parent;
    if (all[target].parent < 0) target = all[parent].depth < DEEPEST ? -1 : parent;
    return add_signature(w, (Signature){parent, label, group, target, KEY_ROOM, all[parent].depth + 1});
}

static inline int count(Walker *w, int which, int32_t position, Total own) {
    Total *total = total_at(&w->arrays[which], position);
    if (!total) return -1;
    total->count += own.count, total->size += own.size, total->length += own.length;
    return 0;
}

static inline int add_node(Walker *w, PyObject *obj, const Kind *kind, Total own, int32_t parent, int32_t signature) {
    if (COUNT_OF(w, NODES, Node) >= w->limit) return PyErr_SetString(PyExc_OverflowError, "too many objects"), -1;
    if (count(w, KINDS, kind->number, own) < 0 || count(w, TOTALS, signature, (Total){1, own.size, own.length}) < 0) return -1;
    Node *node = push(&w->arrays[NODES], sizeof *node);
    PyObject **held = node ? push(&w->arrays[OBJECTS], sizeof obj) : NULL;
    if (!held) return w->arrays[NODES].used -= node ? sizeof *node : 0, -1;
    *node = (Node){parent, signature, kind->number, own.length < INT32_MAX ? (int32_t)own.length : INT32_MAX, own.size};
    *held = Py_NewRef(obj);
    return 0;
}

static inline int add_edge(Walker *w, int32_t node, PyObject *child) {
    int32_t *source = push(&w->arrays[SOURCES], sizeof *source);
    uint64_t *target = source ? push(&w->arrays[TARGETS], sizeof *target) : NULL;
    return target ? (*source = node, *target = (uintptr_t)child, 0) : -1;
}

/* The reference is borrowed, until `hold`. */
static inline int take(Walker *w, PyObject *obj, uint32_t label) {
    if (obj == Py_None) return 0;
    Child *child = push(&w->arrays[CHILDREN], sizeof *child);
    FETCH(obj);
    if (!child) return -1;
    child->obj = obj, child->label = label, child->holder = w->holder;
    return 0;
}

static Py_ssize_t hold(Walker *w, Py_ssize_t held) {
    for (; held < COUNT_OF(w, CHILDREN, Child); held++) Py_INCREF(ITEMS_OF(w, CHILDREN, Child)[held].obj);
    return held;
}

typedef struct { Walker *walker; uint32_t fields, most; PyObject *own_dict; } Taking;

static int take_referent(PyObject *obj, void *state) {
    Taking *taking = state;
    uint32_t label = taking->fields < taking->most ? ++taking->fields : 0;
    return take(taking->walker, obj, obj == taking->own_dict ? OWN_DICT : label);
}

/* It calls no Python code. */
static inline int take_shown(Walker *w, PyObject *obj, const Kind *kind) {
    if (kind->mode == DICT) {
        PyObject *key, *value;
        for (Py_ssize_t position = 0; PyDict_Next(obj, &position, &key, &value);) {
            uint32_t label = PyUnicode_CheckExact(key) ? (uint32_t)PyObject_Hash(key) | KEY_BIT : 0;
            if (take(w, key, 0) < 0 || take(w, value, label) < 0) return -1;
        }
    }
    if (!kind->traverse || PyDict_CheckExact(obj) || (kind->is_gc && !kind->is_gc(obj))) return 0;
    int has_fields = kind->mode == FIELDS || (kind->mode == TUPLE && Py_SIZE(obj) <= TUPLE_LABELS);
    Taking taking = {w, 0, has_fields ? FIELD_LABELS : 0, kind->dict_at ? *(PyObject **)((char *)obj + kind->dict_at) : NULL};
    return kind->traverse(obj, take_referent, &taking) && PyErr_Occurred() ? -1 : 0;
}

static int take_hidden(Walker *w, PyObject *obj, const Kind *kind, Py_ssize_t *held) {
    PyObject *hidden = PyObject_CallFunctionObjArgs(kind->hidden, obj, NULL);
    Py_ssize_t length = hidden ? PyList_Size(hidden) : -1;
    for (Py_ssize_t at = 0; at < length; at++) {
        uint32_t label = kind->mode == FIELDS && at < FIELD_LABELS ? FIELD_LABELS + 1 + (uint32_t)at : 0;
        if (take(w, PyList_GetItem(hidden, at), label) < 0) length = -1;
    }
    *held = hold(w, *held);
    Py_XDECREF(hidden);
    return length < 0 ? -1 : 0;
}

static inline int visit(Walker *w, int32_t node, PyObject *child, uint32_t label, int tier, PyObject *deferred) {
    Kind *kind = kind_of(w, child);
    Total own = {0, 0, 0};
    if (!kind || (kind->mode < LEAF && measure(kind, child, &own) < 0)) return -1;
    int is_small = kind->mode < LEAF && own.size <= SMALL_ATOM && child != w->wanted;
    int seen = mark(w, child, 1);
    if (seen) {
        int is_own_class = kind->is_gc && child != w->wanted && child == (PyObject *)Py_TYPE(OBJECT(w, node));
        return seen < 0 ? -1 : is_small || is_own_class ? 0 : add_edge(w, node, child);
    }
    Node *holder = ITEMS_OF(w, NODES, Node) + node;
    if (is_small && (!label || kind->mode < TEXT)) {
        holder->size += own.size;
        return count(w, KINDS, kind->number, own) < 0 ? -1 : count(w, TOTALS, holder->signature, (Total){0, own.size, 0});
    }
    int32_t signature = extend(w, holder->signature, label, kind->group);
    if (signature < 0) return -1;
    if (kind->tier > tier) {
        PyObject *start = Py_BuildValue("Oii", child, node, signature);
        int failed = !start || PyList_Append(deferred, start) < 0;
        Py_XDECREF(start);
        return failed ? -1 : add_edge(w, node, child);
    }
    return kind->mode >= LEAF && measure(kind, child, &own) < 0 ? -1 : add_node(w, child, kind, own, node, signature);
}

/* Visits the children of a batch of nodes from `first`. Gives the next node, or -1. */
static Py_ssize_t expand(Walker *w, Py_ssize_t first, int tier, PyObject *deferred) {
    Py_ssize_t count = COUNT_OF(w, NODES, Node), next = first, held = 0;
    int failed = PyErr_CheckSignals() < 0;
    while (!failed && next < count && next < first + BATCH && COUNT_OF(w, CHILDREN, Child) < 4 * BATCH) {
        if (next + BATCH / 8 < count) FETCH(OBJECT(w, next + BATCH / 8));
        PyObject *obj = OBJECT(w, next);
        Kind *kind = map_get(&w->kinds, (uintptr_t)Py_TYPE(obj));
        if (!kind) held = hold(w, held), kind = learn_kind(w, Py_TYPE(obj)); /* its class has been changed */
        w->holder = (int32_t)next++;
        failed = !kind || take_shown(w, obj, kind) < 0;
        if (!failed && kind->hidden != Py_None) held = hold(w, held), failed = take_hidden(w, obj, kind, &held) < 0;
    }
    held = hold(w, held);
    for (Py_ssize_t at = 0; at < held; at++) {
        Child *child = ITEMS_OF(w, CHILDREN, Child) + at;
        failed = failed || visit(w, child->holder, child->obj, child->label, tier, deferred) < 0;
        Py_DECREF(child->obj);
    }
    w->arrays[CHILDREN].used = 0;
    return failed ? -1 : next;
}

static int has_begun(Walker *w) { return w->kept ? 1 : (PyErr_SetString(PyExc_ValueError, "no walk has begun"), 0); }

static PyObject *Walker_spread(Walker *w, PyObject *args) {
    PyObject *starts, *obj, *deferred;
    int tier, parent, signature;
    if (!has_begun(w) || !PyArg_ParseTuple(args, "O!i", &PyList_Type, &starts, &tier)) return NULL;
    Py_ssize_t next = COUNT_OF(w, NODES, Node);
    for (Py_ssize_t at = 0; at < PyList_Size(starts); at++) {
        Kind *kind;
        Total own;
        if (!PyArg_ParseTuple(PyList_GetItem(starts, at), "Oii", &obj, &parent, &signature)) return NULL;
        if (signature < 0 || signature >= COUNT_OF(w, SIGNATURES, Signature)) return PyErr_Format(PyExc_ValueError, "no such signature");
        if (!(kind = kind_of(w, obj)) || measure(kind, obj, &own) < 0 || add_node(w, obj, kind, own, parent, signature) < 0) return NULL;
    }
    for (deferred = PyList_New(0); deferred && next < COUNT_OF(w, NODES, Node);)
        if ((next = expand(w, next, tier, deferred)) < 0) Py_CLEAR(deferred);
    return deferred;
}

static PyObject *Walker_mark(Walker *w, PyObject *args) {
    PyObject *obj;
    int to, was = PyArg_ParseTuple(args, "Op", &obj, &to) ? mark(w, obj, to) : -1;
    return was < 0 ? NULL : PyBool_FromLong(was);
}

static PyObject *Walker_unmarked(Walker *w, PyObject *objects) {
    Py_ssize_t length = PyList_Size(objects);
    PyObject *found = length < 0 ? NULL : PyList_New(0);
    for (Py_ssize_t at = 0; found && at < length; at++) {
        PyObject *obj = PyList_GetItem(objects, at);
        int seen = mark(w, obj, -1);
        if (seen < 0 || (!seen && !PyTuple_CheckExact(obj) && PyList_Append(found, obj) < 0)) Py_CLEAR(found);
    }
    return found;
}

static PyObject *Walker_add_root(Walker *w, PyObject *args) {
    int group, room;
    int32_t id = PyArg_ParseTuple(args, "ii", &group, &room) ? add_signature(w, (Signature){-1, 0, group, -1, room, 0}) : -1;
    return id < 0 ? NULL : PyLong_FromLong(id);
}

static PyObject *Walker_array(Walker *w, PyObject *number) {
    long which = PyLong_AsLong(number);
    if (which < 0 || which >= ARRAYS) return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ValueError, "no such array");
    Array *array = &w->arrays[which];
    return push(array, 1) ? Py_BuildValue("On", array->bytes, --array->used) : NULL;
}

static PyObject *Walker_end(Walker *w, PyObject *Py_UNUSED(unused)) {
    while (w->arrays[OBJECTS].used) { /* one at a time, since freeing an object can run any code */
        Py_ssize_t last = COUNT_OF(w, OBJECTS, PyObject *) - 1;
        w->arrays[OBJECTS].used -= sizeof(PyObject *);
        FETCH(OBJECT(w, last > BATCH / 8 ? last - BATCH / 8 : 0));
        Py_DECREF(OBJECT(w, last));
    }
    for (Array *array = w->arrays; array < w->arrays + SIGNATURES; array++) {
        Py_XDECREF(array->bytes);
        *array = (Array){NULL, NULL, 0, 0, array->capacity > array->hint ? array->capacity : array->hint};
    }
    map_clear(&w->pages), map_clear(&w->kinds);
    Py_CLEAR(w->classify);
    Py_CLEAR(w->wanted);
    Py_CLEAR(w->kept);
    return Py_NewRef(Py_None); /* built with 3.12 or later, Py_RETURN_NONE would leave an older Python a reference short */
}

static PyObject *Walker_begin(Walker *w, PyObject *args) {
    PyObject *classify, *wanted;
    if (!PyArg_ParseTuple(args, "OOn", &classify, &wanted, &w->limit)) return NULL;
    Py_DECREF(Walker_end(w, NULL));
    w->limit = w->limit < INT32_MAX ? w->limit : INT32_MAX;
    w->classify = Py_NewRef(classify), w->wanted = Py_NewRef(wanted);
    return (w->kept = PyList_New(0)) ? Py_NewRef((PyObject *)w) : NULL;
}

/* As a sequence, it has the nodes' objects. */
static Py_ssize_t Walker_length(Walker *w) { return COUNT_OF(w, OBJECTS, PyObject *); }

static PyObject *Walker_item(Walker *w, Py_ssize_t node) {
    return node >= 0 && node < Walker_length(w) ? Py_NewRef(OBJECT(w, node)) : PyErr_Format(PyExc_IndexError, "no such node");
}

static void Walker_dealloc(Walker *w) {
    PyTypeObject *type = Py_TYPE((PyObject *)w);
    Py_DECREF(Walker_end(w, NULL));
    Py_XDECREF(w->arrays[SIGNATURES].bytes);
    free(w->index);
    PyObject_Free(w);
    Py_DECREF(type);
}

#define METHOD(name, flags) {#name, (PyCFunction)(void (*)(void))Walker_##name, flags, NULL}
static PyMethodDef methods[] = {
    METHOD(begin, METH_VARARGS), METHOD(add_root, METH_VARARGS), METHOD(mark, METH_VARARGS), METHOD(spread, METH_VARARGS),
    METHOD(unmarked, METH_O), METHOD(array, METH_O), METHOD(end, METH_NOARGS), {NULL, NULL, 0, NULL},
};
static PyType_Slot slots[] = {
    {Py_tp_new, PyType_GenericNew}, {Py_tp_dealloc, Walker_dealloc}, {Py_tp_methods, methods},
    {Py_sq_length, Walker_length},  {Py_sq_item, Walker_item},       {0, NULL},
};
static PyType_Spec spec = {"leakmagic.heap._walk.Walker", sizeof(Walker), 0, Py_TPFLAGS_DEFAULT, slots};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_walk", "The heap walk, in C.", -1, NULL, NULL, NULL, NULL, NULL};

PyMODINIT_FUNC PyInit__walk(void) {
    PyObject *module = PyModule_Create(&definition), *type = module ? PyType_FromSpec(&spec) : NULL;
    if (!type || PyModule_AddObjectRef(module, "Walker", type) < 0) Py_CLEAR(module);
    Py_XDECREF(type);
    return module;
}
