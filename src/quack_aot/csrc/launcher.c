/* The hot path: describe a call's tensors, patch their addresses into a plan, and launch its
 * kernels. It knows no op.
 *
 * A plan is a bytes object that runtime/steps.py packs: a Context, then steps. A step is a Step,
 * one flag a cell (padded to 8 bytes), its MapSpecs, then its cells. A cell is one kernel
 * parameter in 8 bytes. A SLOTTED cell, and a map's address, hold a slot in their top byte and an
 * offset below it. The caller's arguments fill slots 1, 2, ...; slot 0 is zero. An IF_EARLY cell is
 * zero unless the kernel may start before the previous one ends.
 *
 * The driver's entry points come in the plan, so this file links to neither libcuda nor libtorch.
 * NOTICE has NVIDIA's disclaimer and U.S. Government End Users notice for cuda.h.
 */
#include <Python.h>
#include <cuda.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "replay.h"

enum { MAX_SLOTS = 128, MAX_MAPS = 12, MAX_CELLS = 128, SLOT_SHIFT = 56 };
enum { CONSTANT, SLOTTED, IF_EARLY };

typedef struct {
  __typeof__(cuLaunchKernelEx) *launch;
  __typeof__(cuTensorMapEncodeTiled) *encode;
  __typeof__(cuCtxGetCurrent) *get_context;
  __typeof__(cuCtxGetDevice) *get_device;
  __typeof__(cuCtxPushCurrent) *push;
  __typeof__(cuCtxPopCurrent) *pop;
  /* CUDA 12.0's cuStreamGetCaptureInfo. Later headers give that name to another function. */
  CUresult (*get_capture)(CUstream, CUstreamCaptureStatus *, cuuint64_t *, CUgraph *,
                          const CUgraphNode **, size_t *);
  CUcontext primary;
  int32_t device;
  int32_t overlaps;           /* the kernels wait for the previous one themselves */
  int32_t overlaps_in_graphs; /* the driver can capture a launch that starts early */
  int32_t mends_maps;         /* see `mend` */
} Context;

typedef struct {
  CUfunction kernel;
  uint32_t threads, smem_bytes, maps, cells, blocks, cluster;
} Step;

typedef struct {
  uint64_t address;
  cuuint64_t sizes[3], strides[2];
  cuuint32_t box[3], type, swizzle, promotion; /* a box of 0 marks a map that is never used */
} MapSpec;

static uint64_t resolve(uint64_t cell, const uint64_t *slots) {
  return slots[(cell >> SLOT_SHIFT) % MAX_SLOTS] + (cell & ((1ULL << SLOT_SHIFT) - 1));
}

static size_t padded(size_t bytes) { return (bytes + 7) & ~(size_t)7; }

static size_t step_bytes(const Step *step) {
  return sizeof(Step) + padded(step->cells) + step->maps * sizeof(MapSpec) + step->cells * 8;
}

/* Where a stream's capture stands. An `id` of 0 means that there is none. */
typedef struct {
  cuuint64_t id;
  CUgraphNode last;
} Capture;

static _Thread_local Capture after_our_launch;

static Capture capture_of(const Context *context, CUstream stream) {
  CUstreamCaptureStatus status;
  cuuint64_t id;
  const CUgraphNode *nodes;
  size_t count;
  if (!stream || context->get_capture(stream, &status, &id, NULL, &nodes, &count) ||
      status != CU_STREAM_CAPTURE_STATUS_ACTIVE) {
    return (Capture){0, NULL};
  }
  return (Capture){id + 1, count == 1 ? nodes[0] : NULL};
}

/* On Blackwell, some drivers encode a strided tensor of under 128 KiB so that TMA can fault. NVIDIA's
 * remedy, in the release notes of driver 595.71.05, is to clear bit 85. */
static void mend(CUtensorMap *map, const MapSpec *spec) {
  enum { SMALL_BYTES = 128 << 10 };
  double extent = 2.0 * spec->sizes[0]; /* as an integer it could overflow */
  int dims = spec->strides[0] == spec->strides[1] ? 1 : 2; /* both may walk the same rows */
  for (int i = 0; i < dims; i++) extent += (spec->sizes[i + 1] - 1.0) * spec->strides[i];
  if (extent < SMALL_BYTES) map->opaque[1] &= ~(1ULL << (85 - 64));
}

static CUresult launch_step(const Context *context, const Step *step, const uint64_t *slots,
                            CUstream stream, int early) {
  static const cuuint32_t dense[3] = {1, 1, 1};
  const char *flags = (const char *)(step + 1);
  const MapSpec *specs = (const MapSpec *)(flags + padded(step->cells));
  const uint64_t *planned = (const uint64_t *)(specs + step->maps);
  _Alignas(128) CUtensorMap maps[MAX_MAPS];
  uint64_t cells[MAX_CELLS];
  void *params[MAX_MAPS + MAX_CELLS];

  for (uint32_t i = 0; i < step->maps; i++) {
    const MapSpec *spec = &specs[i];
    params[i] = &maps[i];
    if (spec->box[0] == 0) {
      memset(&maps[i], 0, sizeof(CUtensorMap));
      continue;
    }
    CUresult status = context->encode(
        &maps[i], spec->type, spec->sizes[2] ? 3 : 2, (void *)resolve(spec->address, slots),
        spec->sizes, spec->strides, spec->box, dense, CU_TENSOR_MAP_INTERLEAVE_NONE, spec->swizzle,
        spec->promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status != CUDA_SUCCESS) return status;
    if (context->mends_maps) mend(&maps[i], spec);
  }
  for (uint32_t i = 0; i < step->cells; i++) {
    cells[i] = flags[i] == SLOTTED ? resolve(planned[i], slots) : planned[i];
    if (flags[i] == IF_EARLY && !early) cells[i] = 0;
    params[step->maps + i] = &cells[i];
  }

  CUlaunchAttribute attributes[2] = {
      {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
       .value.programmaticStreamSerializationAllowed = 1},
      {.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value.clusterDim = {step->cluster, 1, 1}},
  };
  CUlaunchConfig config = {
      .gridDimX = step->blocks, .gridDimY = 1, .gridDimZ = 1,
      .blockDimX = step->threads, .blockDimY = 1, .blockDimZ = 1,
      .sharedMemBytes = step->smem_bytes, .hStream = stream,
      .attrs = early ? attributes : attributes + 1, .numAttrs = early + (step->cluster > 1),
  };
  return context->launch(&config, step->kernel, params, NULL);
}

static CUresult launch_plan(const char *plan, const char *end, const uint64_t *slots,
                            CUstream stream) {
  const Context *context = (const Context *)plan;
  CUcontext current = NULL;
  CUdevice device = -1;
  CUresult status = context->get_context(&current);
  if (status != CUDA_SUCCESS) return status;
  /* Keep any context of the right device, a green one for instance. A new thread has none. */
  int borrow = current != context->primary &&
               (!current || context->get_device(&device) || device != context->device);
  if (borrow && (status = context->push(context->primary)) != CUDA_SUCCESS) return status;

  /* In a graph, an early start costs time after a kernel that never signals for it, as PyTorch's do
   * not. So there it is asked for only after one of ours. */
  Capture capture = capture_of(context, stream);
  int overlaps = context->overlaps && (!capture.id || context->overlaps_in_graphs);
  int early = !capture.id || (capture.id == after_our_launch.id && capture.last == after_our_launch.last);
  for (const char *at = plan + sizeof(Context); at < end && status == CUDA_SUCCESS;) {
    const Step *step = (const Step *)at;
    if (at + sizeof(Step) > end || step->maps > MAX_MAPS || step->cells > MAX_CELLS ||
        (at += step_bytes(step)) > end) {
      status = CUDA_ERROR_INVALID_VALUE;
    } else {
      status = launch_step(context, step, slots, stream, early && overlaps);
      early = 1;
    }
  }
  if (capture.id && end > plan + sizeof(Context)) after_our_launch = capture_of(context, stream);
  if (borrow) context->pop(&current);
  return status;
}

/* While a trace is open, it is called with the plan and the stream of each launch. */
static PyObject *observer;

static PyObject *observe(PyObject *module, PyObject *function) {
  (void)module;
  PyObject *previous = observer;
  observer = function == Py_None ? NULL : Py_NewRef(function);
  Py_XDECREF(previous);
  return Py_NewRef(Py_None); /* from 3.12 Py_RETURN_NONE adds no reference, which 3.10 needs */
}

/* The names of a tensor's attributes and methods. */
static PyObject *shape_name, *stride_name, *dtype_name, *device_name, *data_ptr_name;
static PyObject *requires_grad_name, *is_neg_name;

static uint64_t address_of(PyObject *tensor) {
  PyObject *number = PyObject_CallMethodObjArgs(tensor, data_ptr_name, NULL);
  if (!number) {
    if (PyErr_ExceptionMatches(PyExc_AttributeError)) {
      PyErr_SetString(PyExc_TypeError, "an argument is not a tensor");
    }
    return 0;
  }
  uint64_t address = (uintptr_t)PyLong_AsVoidPtr(number);
  Py_DECREF(number);
  return address;
}

/* Gives up the reference. Returns -1 after an error. */
static int truth_of(PyObject *result) {
  if (!result) return -1;
  int is_true = PyObject_IsTrue(result);
  Py_DECREF(result);
  return is_true;
}

/* Whether x's memory does not hold its values, or -1 after an error. See ops/memory.py. */
static int is_unreadable(PyObject *x, PyObject *lacks_memory) {
  const uint64_t low_address = 1ULL << 40;
  int found = truth_of(PyObject_CallMethodObjArgs(x, is_neg_name, NULL));
  if (!found && address_of(x) < low_address) {
    found = PyErr_Occurred() ? -1 : truth_of(PyObject_CallFunctionObjArgs(lacks_memory, x, NULL));
  }
  if (found >= 0 || !PyErr_ExceptionMatches(PyExc_RuntimeError)) return found;
  PyErr_Clear(); /* it has no storage at all: it is sparse, or a wrapper */
  return 1;
}

enum { DIRECT, RECORDED, DISPATCHED };

/* The part of `ops.routing.route` that looks at each argument. */
static PyObject *route_tensors(PyObject *module, PyObject *const *args, Py_ssize_t count) {
  (void)module;
  if (count != 5 || !PyTuple_Check(args[0]) || !PyType_Check(args[2])) {
    return PyErr_Format(PyExc_TypeError, "route_tensors takes a tuple, a flag and three callables");
  }
  PyObject *arguments = args[0], *lacks_memory = args[4];
  PyTypeObject *tensor = (PyTypeObject *)args[2], *parameter = (PyTypeObject *)args[3];
  int is_recording = args[1] == Py_True, needs_gradient = 0;
  for (Py_ssize_t i = 0, size = PyTuple_Size(arguments); i < size; i++) {
    PyObject *x = PyTuple_GetItem(arguments, i);
    if (Py_TYPE(x) != tensor && Py_TYPE(x) != parameter) {
      if (PyType_IsSubtype(Py_TYPE(x), tensor)) return PyLong_FromLong(DISPATCHED);
      continue;
    }
    if (is_recording && !needs_gradient) {
      if ((needs_gradient = truth_of(PyObject_GetAttr(x, requires_grad_name))) < 0) return NULL;
    }
    int unreadable = is_unreadable(x, lacks_memory);
    if (unreadable) return unreadable < 0 ? NULL : PyLong_FromLong(DISPATCHED);
  }
  return PyLong_FromLong(needs_gradient ? RECORDED : DIRECT);
}

enum { LAYOUT_FIELDS = 5, MAX_ITEMS = MAX_SLOTS * (1 + LAYOUT_FIELDS) };

/* Writes the fields of a `planning.tensors.Layout`. Returns how many: fewer after an error. */
static int describe_tensor(PyObject *x, PyObject **fields) {
  uint64_t address = address_of(x);
  if (PyErr_Occurred() || !(fields[0] = PyObject_GetAttr(x, shape_name))) return 0;
  if (!(fields[1] = PyObject_CallMethodObjArgs(x, stride_name, NULL))) return 1;
  if (!(fields[2] = PyObject_GetAttr(x, dtype_name))) return 2;
  if (!(fields[3] = PyObject_GetAttr(x, device_name))) return 3;
  return 4 + !!(fields[4] = PyLong_FromLong(address % 16));
}

/* One flat tuple, which is quickest to look up: each name, and after a tensor's, its layout. */
static PyObject *describe(PyObject *module, PyObject *arguments) {
  (void)module;
  if (!PyDict_Check(arguments) || PyDict_Size(arguments) > MAX_SLOTS) {
    return PyErr_Format(PyExc_TypeError, "describe takes a dict of up to %d items", MAX_SLOTS);
  }
  PyObject *items[MAX_ITEMS], *name, *x;
  int count = 0, written = LAYOUT_FIELDS;
  for (Py_ssize_t at = 0; written == LAYOUT_FIELDS && PyDict_Next(arguments, &at, &name, &x);) {
    if (x == Py_None) continue;
    items[count++] = Py_NewRef(name);
    if (!PyFloat_CheckExact(x)) count += written = describe_tensor(x, &items[count]);
  }
  PyObject *result = written == LAYOUT_FIELDS ? PyTuple_New(count) : NULL;
  for (int i = 0; i < count; i++) {
    if (result) {
      PyTuple_SetItem(result, i, items[i]);
    } else {
      Py_DECREF(items[i]);
    }
  }
  return result;
}

static PyObject *launch(PyObject *module, PyObject *const *args, Py_ssize_t count) {
  (void)module;
  char *plan;
  Py_ssize_t size;
  Py_ssize_t filled = count == 3 && PyTuple_Check(args[2]) ? PyTuple_Size(args[2]) : MAX_SLOTS;
  if (filled >= MAX_SLOTS) {
    return PyErr_Format(PyExc_TypeError,
                        "launch takes a plan, a stream and a tuple of up to %d slots", MAX_SLOTS - 1);
  }
  if (PyBytes_AsStringAndSize(args[0], &plan, &size) < 0) return NULL;
  if (size < (Py_ssize_t)sizeof(Context)) return PyErr_Format(PyExc_ValueError, "not a plan");

  CUstream stream = PyLong_AsVoidPtr(args[1]);
  uint64_t slots[MAX_SLOTS] = {0};
  PyObject *x = NULL;
  for (Py_ssize_t i = 0; i < filled && !PyErr_Occurred(); i++) {
    PyObject *previous = x;
    if ((x = PyTuple_GetItem(args[2], i)) == previous) {
      slots[i + 1] = slots[i];
    } else if (PyFloat_CheckExact(x)) {
      float value = (float)PyFloat_AsDouble(x);
      memcpy(&slots[i + 1], &value, sizeof value);
    } else {
      slots[i + 1] = PyLong_CheckExact(x) ? (uintptr_t)PyLong_AsVoidPtr(x) : address_of(x);
    }
  }
  if (PyErr_Occurred()) return NULL;

  CUresult status;
  Py_BEGIN_ALLOW_THREADS
  status = launch_plan(plan, plan + size, slots, stream);
  Py_END_ALLOW_THREADS
  if (observer && status == CUDA_SUCCESS) {
    PyObject *function = Py_NewRef(observer); /* another thread may end the trace meanwhile */
    PyObject *result = PyObject_CallFunctionObjArgs(function, args[0], args[1], NULL);
    Py_DECREF(function);
    if (!result) return NULL;
    Py_DECREF(result);
  }
  return PyLong_FromLong(status);
}

static PyObject *is_set(PyObject *module, PyObject *name) {
  (void)module;
  const char *text = PyUnicode_AsUTF8AndSize(name, NULL);
  return text ? PyBool_FromLong(getenv(text) != NULL) : NULL;
}

static PyMethodDef methods[] = {
    {"launch", (PyCFunction)(void (*)(void))launch, METH_FASTCALL,
     "launch(plan, stream, slots) -> CUresult. A slot is a tensor, an address or a float."},
    {"route_tensors", (PyCFunction)(void (*)(void))route_tensors, METH_FASTCALL,
     "route_tensors(arguments, is_recording, Tensor, Parameter, lacks_memory) -> the route."},
    {"describe", describe, METH_O, "describe(arguments) -> all that a plan may depend on."},
    {"replay", (PyCFunction)(void (*)(void))replay, METH_FASTCALL,
     "replay(code, constants, memory, input) -> the traced function's result, or where it failed."},
    {"new_memory", new_memory, METH_NOARGS, "new_memory() -> the registers for one tree."},
    {"is_set", is_set, METH_O, "is_set(name): as `name in os.environ`, but far quicker."},
    {"observe", observe, METH_O, "observe(function | None): call it after each launch."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "quack_aot._launcher", .m_methods = methods};

PyMODINIT_FUNC PyInit__launcher(void) {
  int is_named = (shape_name = PyUnicode_InternFromString("shape")) &&
                 (stride_name = PyUnicode_InternFromString("stride")) &&
                 (dtype_name = PyUnicode_InternFromString("dtype")) &&
                 (device_name = PyUnicode_InternFromString("device")) &&
                 (requires_grad_name = PyUnicode_InternFromString("requires_grad")) &&
                 (is_neg_name = PyUnicode_InternFromString("is_neg")) &&
                 (data_ptr_name = PyUnicode_InternFromString("data_ptr"));
  return is_named ? PyModuleDef_Init(&definition) : NULL;
}
