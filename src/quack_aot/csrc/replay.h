/* Running a planner's traces on new sizes. core/tracing.py records them, and runtime/traces.py
 * joins them into a tree. It is part of the launcher's module.
 *
 * A register holds an integer or an object, and each instruction that succeeds fills the next one.
 * An instruction fails if it is a guard that does not hold, or if Python's result would not be an
 * integer of 64 bits. The run then goes on at its `otherwise`, or ends if there is none. An
 * exception goes to the caller: it is the planner's own, or that of a signal's handler.
 *
 * From one call to the next, most of a plan stays the same. So a tree keeps its registers, and an
 * instruction whose operands have not changed is skipped. All of them are pure.
 */
#include <Python.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_LENGTH = 4096, NEVER_CHANGES = MAX_LENGTH, ALWAYS_CHANGES };

enum {
  /* `a` and `b` are registers. */
  ADD, SUBTRACT, MULTIPLY, DIVIDE, REMAINDER, AND, OR, SHIFT_LEFT, SHIFT_RIGHT,
  LESS, AT_MOST, EQUAL, UNEQUAL, MINIMUM, MAXIMUM, CALL,
  /* `a` is a register. Any `b` is a number, or that of a constant. */
  BIT_LENGTH, UNBOX, COPY, BOX_INT, BOX_BOOL, ITEM, ATTRIBUTE,
  GUARD_INTEGER, GUARD_TYPE, GUARD_LENGTH, GUARD_VALUE, RETURN,
  /* Any `a` is a number, or that of a constant. */
  INTEGER, CONSTANT_OBJECT, INPUT, TUPLE,
};

typedef struct {
  int64_t opcode, a, b, otherwise;
} Instruction;

typedef struct {
  int64_t integer;
  PyObject *object;  /* a reference of its own, or NULL */
  int32_t place;     /* of the instruction that filled it */
  uint16_t reads[2]; /* the registers that it came from */
} Register;

/* The registers of a tree's last run. */
typedef struct {
  int length, filled; /* how many that run reached, and how many any run has */
  int is_busy;        /* a thread is inside one of its calls; others get a memory of their own */
  Register registers[MAX_LENGTH];
} Memory;

/* Python's `//` and `%`, which round down. */
static inline int divide(int64_t x, int64_t y, int64_t *quotient, int64_t *remainder) {
  if (y == 0 || x == INT64_MIN) return 0;
  int rounded_up = x % y && (x ^ y) < 0;
  *quotient = x / y - rounded_up;
  *remainder = x % y + (rounded_up ? y : 0);
  return 1;
}

static inline int bit_length(int64_t x) {
  return x ? 64 - __builtin_clzll(x < 0 ? -(uint64_t)x : (uint64_t)x) : 0;
}

static inline int unbox(PyObject *x, int64_t *value) {
  int overflows = 1;
  if (PyLong_CheckExact(x)) *value = PyLong_AsLongLongAndOverflow(x, &overflows);
  return !overflows;
}

static inline PyObject *tuple_of(const Register *items, Py_ssize_t count) {
  PyObject *tuple = PyTuple_New(count);
  for (Py_ssize_t i = 0; tuple && i < count; i++) {
    Py_INCREF(items[i].object);
    PyTuple_SetItem(tuple, i, items[i].object);
  }
  return tuple;
}

static void remember(Memory *memory, int length) {
  memory->length = length;
  if (memory->filled < length) memory->filled = length;
}

/* The registers that an instruction reads. A tuple's are tested apart. */
static inline void note_reads(const Instruction *at, uint16_t *reads) {
  reads[0] = at->opcode < INTEGER ? at->a : at->opcode < INPUT ? NEVER_CHANGES : ALWAYS_CHANGES;
  reads[1] = at->opcode <= CALL ? at->b : reads[0];
}

/* Returns the result, or else the place of the instruction that failed. */
static PyObject *run_traces(const Instruction *code, PyObject *constants, PyObject *input,
                            Memory *memory) {
  Register *registers = memory->registers, *own = registers;
  const Register *known_end = registers + memory->length;
  uint8_t changed[] = {[ALWAYS_CHANGES] = 1}; /* for each register, since the last run */
#define A registers[at->a]
#define B registers[at->b]
#define NAMED(number) PyList_GetItem(constants, number)
#define REQUIRE(condition) if (condition) break; else goto failed
#define NEW(reference) REQUIRE((object = (reference)))
#define BORROWED(reference) object = (reference); Py_XINCREF(object); REQUIRE(object)
  for (const Instruction *at = code;;) {
    /* Skip ahead while the last run had the same instruction here, on the same operands. */
    int32_t place = at - code;
    int is_known;
    while ((is_known = own < known_end && own->place == place) &&
           !(changed[own->reads[0]] | changed[own->reads[1]])) {
      own++, place++;
    }
    at = code + place;
    uint8_t *own_change = changed + (own - registers);
    if (is_known && at->opcode == TUPLE && !memchr(own_change - at->a, 1, at->a)) {
      at++, own++;
      continue;
    }
    int64_t integer = 0, unused;
    PyObject *object = NULL;
    switch (at->opcode) {
      case ADD: REQUIRE(!__builtin_add_overflow(A.integer, B.integer, &integer));
      case SUBTRACT: REQUIRE(!__builtin_sub_overflow(A.integer, B.integer, &integer));
      case MULTIPLY: REQUIRE(!__builtin_mul_overflow(A.integer, B.integer, &integer));
      case DIVIDE: REQUIRE(divide(A.integer, B.integer, &integer, &unused));
      case REMAINDER: REQUIRE(divide(A.integer, B.integer, &unused, &integer));
      case AND: integer = A.integer & B.integer; break;
      case OR: integer = A.integer | B.integer; break;
      case SHIFT_LEFT:
        REQUIRE((uint64_t)B.integer < 63 &&
                !__builtin_mul_overflow(A.integer, (int64_t)1 << B.integer, &integer));
      case SHIFT_RIGHT:
        integer = A.integer >> (B.integer & 63);
        REQUIRE((uint64_t)B.integer < 64);
      case LESS: integer = A.integer < B.integer; break;
      case AT_MOST: integer = A.integer <= B.integer; break;
      case EQUAL: integer = A.integer == B.integer; break;
      case UNEQUAL: integer = A.integer != B.integer; break;
      case MINIMUM: integer = A.integer < B.integer ? A.integer : B.integer; break;
      case MAXIMUM: integer = A.integer > B.integer ? A.integer : B.integer; break;
      case CALL: NEW(PyObject_Call(A.object, B.object, NULL));
      case BIT_LENGTH: integer = bit_length(A.integer); break;
      case UNBOX: REQUIRE(unbox(A.object, &integer));
      case COPY: BORROWED(A.object);
      case BOX_INT: NEW(PyLong_FromLongLong(A.integer));
      case BOX_BOOL: BORROWED(A.integer ? Py_True : Py_False);
      case ITEM: BORROWED(PyTuple_GetItem(A.object, at->b));
      case ATTRIBUTE: NEW(PyObject_GetAttr(A.object, NAMED(at->b)));
      case GUARD_INTEGER: REQUIRE(A.integer == at->b);
      case GUARD_TYPE: REQUIRE((PyObject *)Py_TYPE(A.object) == NAMED(at->b));
      case GUARD_LENGTH: REQUIRE(PyObject_Size(A.object) == at->b);
      case GUARD_VALUE: REQUIRE(PyObject_RichCompareBool(A.object, NAMED(at->b), Py_EQ) > 0);
      case INTEGER: integer = at->a; break;
      case CONSTANT_OBJECT: BORROWED(NAMED(at->a));
      case INPUT: BORROWED(input);
      case TUPLE: NEW(tuple_of(own - at->a, at->a));
      case RETURN: remember(memory, own - registers); return Py_NewRef(A.object);
      default: goto failed;
    }
    PyObject *old = own->object;
    *own_change = !is_known || integer != own->integer || object != old;
    own->integer = integer, own->object = object, own->place = place;
    if (!is_known) note_reads(at, own->reads);
    Py_XDECREF(old);
    at++, own++;
    continue;
  failed:
    if (PyErr_Occurred() || !at->otherwise) {
      remember(memory, own - registers);
      return PyErr_Occurred() ? NULL : PyLong_FromSsize_t(at - code);
    }
    at = code + at->otherwise;
  }
#undef A
#undef B
#undef NAMED
#undef REQUIRE
#undef NEW
#undef BORROWED
}

static void free_memory(PyObject *capsule) {
  Memory *memory = PyCapsule_GetPointer(capsule, NULL);
  for (int i = 0; i < memory->filled; i++) Py_XDECREF(memory->registers[i].object);
  free(memory);
}

static PyObject *new_memory(PyObject *module, PyObject *none) {
  (void)module, (void)none;
  Memory *memory = calloc(1, sizeof(Memory));
  PyObject *capsule = memory ? PyCapsule_New(memory, NULL, free_memory) : PyErr_NoMemory();
  if (!capsule) free(memory);
  return capsule;
}

static PyObject *replay(PyObject *module, PyObject *const *args, Py_ssize_t count) {
  if (count != 4 || !PyBytes_Check(args[0]) || !PyList_Check(args[1]) ||
      !PyCapsule_CheckExact(args[2])) {
    return PyErr_Format(PyExc_TypeError, "replay takes code, constants, a memory and an input");
  }
  if (PyBytes_Size(args[0]) == 0) return PyLong_FromLong(0);
  Memory *memory = PyCapsule_GetPointer(args[2], NULL);
  if (!memory) return NULL;
  PyObject *capsule = memory->is_busy ? new_memory(module, NULL) : Py_NewRef(args[2]);
  if (!capsule) return NULL;
  memory = PyCapsule_GetPointer(capsule, NULL);
  memory->is_busy = 1;
  const Instruction *code = (const Instruction *)PyBytes_AsString(args[0]);
  PyObject *result = run_traces(code, args[1], args[3], memory);
  memory->is_busy = 0;
  Py_DECREF(capsule);
  return result;
}
