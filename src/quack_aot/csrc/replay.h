/* Running a planner's traces on new sizes. core/tracing.py records them, and runtime/traces.py
 * joins them into a tree. It is part of the launcher's module.
 *
 * A register holds an integer or an object, and each instruction that succeeds fills the next one.
 * An instruction fails if it is a guard that does not hold, if Python's result would not fit 64
 * bits, or if Python raises. The run then goes on at its `otherwise`, or ends if there is none.
 */
#include <Python.h>
#include <stdint.h>

enum { MAX_LENGTH = 4096 };

enum {
  /* These give integers. `a` and `b` are registers, but for INTEGER's `a`. */
  INTEGER, ADD, SUBTRACT, MULTIPLY, DIVIDE, REMAINDER, AND, OR, SHIFT_LEFT, SHIFT_RIGHT,
  LESS, AT_MOST, EQUAL, UNEQUAL, MINIMUM, MAXIMUM, BIT_LENGTH, UNBOX,
  /* These give objects. */
  INPUT, CONSTANT_OBJECT, COPY, BOX_INT, BOX_BOOL, TUPLE, ITEM, ATTRIBUTE, CALL,
  /* These test register `a` against `b`, which is a number or that of a constant. */
  GUARD_INTEGER, GUARD_TYPE, GUARD_LENGTH, GUARD_VALUE,
  RETURN,
};

typedef struct {
  int64_t opcode, a, b, otherwise;
} Instruction;

typedef union {
  int64_t integer;
  PyObject *object; /* borrowed */
} Register;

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

/* Returns the result, or else the place of the instruction that failed. `made` gets the objects
 * that the registers borrow. */
static PyObject *run_traces(const Instruction *code, PyObject *constants, PyObject *input,
                            PyObject **made, int *made_count) {
  Register registers[MAX_LENGTH], *next = registers;
  int64_t unused;
#define A registers[at->a]
#define B registers[at->b]
#define NAMED(number) PyList_GetItem(constants, number)
#define REQUIRE(condition) if (condition) break; else goto failed
#define MAKE(new) REQUIRE((next->object = (new)) && (made[(*made_count)++] = next->object))
  for (const Instruction *at = code;;) {
    switch (at->opcode) {
      case INTEGER: next->integer = at->a; break;
      case ADD: REQUIRE(!__builtin_add_overflow(A.integer, B.integer, &next->integer));
      case SUBTRACT: REQUIRE(!__builtin_sub_overflow(A.integer, B.integer, &next->integer));
      case MULTIPLY: REQUIRE(!__builtin_mul_overflow(A.integer, B.integer, &next->integer));
      case DIVIDE: REQUIRE(divide(A.integer, B.integer, &next->integer, &unused));
      case REMAINDER: REQUIRE(divide(A.integer, B.integer, &unused, &next->integer));
      case AND: next->integer = A.integer & B.integer; break;
      case OR: next->integer = A.integer | B.integer; break;
      case SHIFT_LEFT:
        REQUIRE((uint64_t)B.integer < 63 &&
                !__builtin_mul_overflow(A.integer, (int64_t)1 << B.integer, &next->integer));
      case SHIFT_RIGHT:
        next->integer = A.integer >> (B.integer & 63);
        REQUIRE((uint64_t)B.integer < 64);
      case LESS: next->integer = A.integer < B.integer; break;
      case AT_MOST: next->integer = A.integer <= B.integer; break;
      case EQUAL: next->integer = A.integer == B.integer; break;
      case UNEQUAL: next->integer = A.integer != B.integer; break;
      case MINIMUM: next->integer = A.integer < B.integer ? A.integer : B.integer; break;
      case MAXIMUM: next->integer = A.integer > B.integer ? A.integer : B.integer; break;
      case BIT_LENGTH: next->integer = bit_length(A.integer); break;
      case UNBOX: REQUIRE(unbox(A.object, &next->integer));
      case INPUT: next->object = input; break;
      case CONSTANT_OBJECT: REQUIRE((next->object = NAMED(at->a)));
      case COPY: *next = A; break;
      case BOX_INT: MAKE(PyLong_FromLongLong(A.integer));
      case BOX_BOOL: next->object = A.integer ? Py_True : Py_False; break;
      case TUPLE: MAKE(tuple_of(next - at->a, at->a));
      case ITEM: REQUIRE((next->object = PyTuple_GetItem(A.object, at->b)));
      case ATTRIBUTE: MAKE(PyObject_GetAttr(A.object, NAMED(at->b)));
      case CALL: MAKE(PyObject_Call(A.object, B.object, NULL));
      case GUARD_INTEGER: REQUIRE(A.integer == at->b);
      case GUARD_TYPE: REQUIRE((PyObject *)Py_TYPE(A.object) == NAMED(at->b));
      case GUARD_LENGTH: REQUIRE(PyObject_Size(A.object) == at->b);
      case GUARD_VALUE: REQUIRE(PyObject_RichCompareBool(A.object, NAMED(at->b), Py_EQ) > 0);
      case RETURN: return Py_NewRef(A.object);
      default: return PyErr_Format(PyExc_ValueError, "not a trace");
    }
    at++, next++;
    continue;
  failed:
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
    PyErr_Clear(); /* the planner raises it again */
    if (!at->otherwise) return PyLong_FromSsize_t(at - code);
    at = code + at->otherwise;
  }
#undef A
#undef B
#undef NAMED
#undef REQUIRE
#undef MAKE
}

static PyObject *replay(PyObject *module, PyObject *const *args, Py_ssize_t count) {
  (void)module;
  if (count != 3 || !PyBytes_Check(args[0]) || !PyList_Check(args[1])) {
    return PyErr_Format(PyExc_TypeError, "replay takes code, a list of constants and an input");
  }
  if (PyBytes_Size(args[0]) == 0) return PyLong_FromLong(0);
  PyObject *made[MAX_LENGTH];
  int made_count = 0;
  const Instruction *code = (const Instruction *)PyBytes_AsString(args[0]);
  PyObject *result = run_traces(code, args[1], args[2], made, &made_count);
  while (made_count--) Py_DECREF(made[made_count]);
  return result;
}
