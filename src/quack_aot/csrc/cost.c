/* The GEMMs' estimate, and the network that corrects any op's. dispatch/cost.py describes both, and
 * packs the records below.
 *
 * Dispatch and the tuner's fit both run this code. It is C because a new shape must be priced for
 * hundreds of candidates in a few microseconds.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>
#include <string.h>

/* Before 3.13 only this name of the stable ABI takes `y#`, and newer headers no longer pick it. */
#ifndef PyArg_ParseTuple
PyAPI_FUNC(int) _PyArg_ParseTuple_SizeT(PyObject *, const char *, ...);
#define PyArg_ParseTuple _PyArg_ParseTuple_SizeT
#endif

/* The network's inputs come in three groups. */
enum { OF_SCHEDULE = 37, TRAITS = 18, OF_TRAFFIC = 9, FEATURES = OF_SCHEDULE + TRAITS + OF_TRAFFIC,
       WIDTH = 64, MAX_SHORTLIST = 64 };
_Static_assert(FEATURES <= WIDTH, "`layer` lists up to WIDTH inputs");
static const float MAX_CORRECTION = 0.5f;
static const double DEPOSIT_STEPS = 7;

/* Wider vectors change no result: each sum has a lane of its own, and nothing is fused. */
#ifdef __x86_64__
#define WITH_AVX2 __attribute__((flatten, target_clones("avx2", "default")))
#else
#define WITH_AVX2
#endif

typedef struct {
  double m, n, k, batch, plain_store, a_pitch, b_pitch;
  double uneven; /* `m` is the mean over the batch, so its last tile is half full on average */
  double b_entries; /* 1 if the batch shares B */
  double short_parts; /* a tail may end with one */
} Problem;

typedef struct {
  double span_m, span_n, tile_m, tile_n, tile_k, stages, k_multiple;
  double parts, groups, tail, separate; /* `groups` clusters share one tile's `parts` of K */
  double lanes, lone;                   /* clusters resident at once; the same, at one an SM */
  double sm_share;                      /* blocks of a cluster, over the GPU's SMs */
  double traits[TRAITS];
} Candidate;

typedef struct {
  double chain, crowd, total, dram, tile, general_tile, ragged_tile, launch;
  double cluster, cluster_part, scratch, scratch_part, separate, separate_dram;
} Coefficients;

/* Each layer's last row is its bias. */
typedef struct {
  const float (*hidden)[WIDTH], *last;
  int inputs, layers;
} Network;

typedef struct {
  double us, chain, crowd, total, dram, rows, cols, clusters, part_steps;
} Estimate;

static double fourth(double x) { return x * x * x * x; }

static int divides(long long unit, double size) { return (long long)size % unit == 0; }

/* What all the ways to split K for one kernel share. */
typedef struct {
  double rows, cols, tiles, steps;
} Tiling;

static inline Tiling tiling_of(const Problem *p, const Candidate *o) {
  double rows = p->uneven ? fmax(1, p->m / o->span_m + 0.5) : ceil(p->m / o->span_m);
  double cols = ceil(p->n / o->span_n);
  return (Tiling){rows, cols, rows * cols * p->batch, ceil(p->k / o->tile_k)};
}

static inline double dram_us(const Problem *p, const Coefficients *c) {
  return c->dram * 2e-6 * (p->batch * p->m * (p->k + p->n) + p->b_entries * p->k * p->n);
}

/* To sum the parts of K that lie in several clusters. */
static inline double summing_us(const Problem *p, const Candidate *o, const Coefficients *c) {
  if (o->separate) return c->separate + c->separate_dram * 4e-6 * p->batch * p->m * p->n * o->groups;
  return o->groups > 1 ? c->scratch + c->scratch_part * (o->groups - 1) : 0;
}

static inline Estimate estimate(const Problem *p, const Candidate *o, const Coefficients *c,
                                Tiling t) {
  Estimate e = {.rows = t.rows, .cols = t.cols};
  double tiles = t.tiles, steps = t.steps;
  double whole_waves = o->tail ? ceil((tiles + 1) / o->lanes) - 1 : 0, whole_steps = whole_waves * steps;
  e.part_steps = ceil(steps / o->parts);
  double cut = tiles - whole_waves * o->lanes, helpers = o->lanes - (o->groups - 1) * cut;
  e.clusters = cut * o->groups;
  if (o->tail && p->short_parts && 0 < helpers && helpers < cut) { /* see `long_part` */
    double turns = ceil(cut / helpers), longer = o->groups - 1;
    e.part_steps = ceil(fmin(turns * (steps + DEPOSIT_STEPS) / (turns * longer + 1), steps / longer));
    e.clusters = o->lanes;
  }
  double waves = ceil(e.clusters / o->lanes), together = o->parts / o->groups;

  e.chain = c->chain * (whole_steps + waves * e.part_steps);
  e.crowd = c->crowd * (whole_steps + ceil(e.clusters / o->lone) * e.part_steps);
  e.total = c->total * tiles * steps * o->sm_share / together;
  e.dram = dram_us(p, c);
  e.us = sqrt(sqrt(fourth(e.chain) + fourth(e.crowd) + fourth(e.total) + fourth(e.dram)));

  double otherwise = o->separate || divides(8, p->n) ? c->general_tile : c->ragged_tile;
  int plain = p->plain_store && !o->separate;
  e.us += c->launch + (whole_waves + waves) * (c->tile + (plain ? 0 : otherwise));
  if (together > 1) e.us += waves * (c->cluster + c->cluster_part * (together - 1));
  e.us += summing_us(p, o, c);
  if (o->k_multiple > 1 && (long long)p->k % (long long)o->k_multiple) e.us = INFINITY;
  return e;
}

/* Whether the estimate is sure to exceed `limit`. It counts one wave, and so needs no division:
 * each bound is multiplied by the parts of K. No coefficient is negative. */
static inline int exceeds(const Problem *p, const Candidate *o, const Coefficients *c, Tiling t,
                          double limit) {
  const double rounding = 1 + 1e-9;
  double room = limit * rounding - c->launch - c->tile - summing_us(p, o, c);
  if (o->parts > o->groups && !o->tail) room -= c->cluster;
  double total = c->total * t.tiles * t.steps * o->sm_share * o->groups;
  double bounds = fourth(c->chain * t.steps) + fourth(c->crowd * t.steps) + fourth(total) +
                  fourth(dram_us(p, c) * o->parts);
  return t.tiles > 0 && (room < 0 || bounds > fourth(room * o->parts));
}

static double least(double x, double y) { return x < y ? x : y; }

/* Capped where the tuner's problems end, so that the network never extrapolates. */
static float capped_log(double x, double cap) { return logf((float)least(x, cap)); }

static void describe_schedule(const Problem *p, const Candidate *o, const Estimate *e,
                              float *features) {
  double clusters = e->clusters > 0 ? e->clusters : o->lanes;
  double waves = clusters / o->lanes, occupancy = clusters / o->lone;
  const float own[OF_SCHEDULE] = {
      capped_log(e->us, 1000), capped_log(e->part_steps, 256), capped_log(p->batch, 64),
      capped_log(e->rows, 32), capped_log(e->cols, 32),
      capped_log(waves, 8), capped_log(ceil(waves), 8), least(waves, 1), waves <= 0.5,
      capped_log(occupancy, 16), capped_log(ceil(occupancy), 16), occupancy / ceil(occupancy),
      e->chain / e->us, e->crowd / e->us, e->total / e->us, e->dram / e->us,
      p->m / (e->rows * o->span_m), p->n / (e->cols * o->span_n),
      capped_log(p->m, o->tile_m), capped_log(p->n, o->tile_n), least(e->part_steps / o->stages, 2),
      ceil(p->k / o->tile_k) / (e->part_steps * o->parts),
      divides(2, e->rows), divides(2, e->cols), e->rows == 1, e->cols == 1,
      capped_log(p->batch * p->k * (p->m + p->n), 1e8), capped_log(p->batch * p->m * p->n, 1e8),
      /* Whether rows start on a sector, on a cache line, and a multiple of 2 KiB apart. */
      divides(16, p->a_pitch), divides(64, p->a_pitch), divides(1024, p->a_pitch),
      divides(16, p->b_pitch), divides(64, p->b_pitch), divides(1024, p->b_pitch),
      divides(16, p->n), divides(64, p->n), p->plain_store,
  };
  memcpy(features, own, sizeof own);
}

/* What a row costs beyond its bytes: most if rows start inside a sector, none on a cache line. */
static double straddling(double pitch) { return divides(64, pitch) ? 0 : divides(16, pitch) ? 0.6 : 1; }

static void describe_traffic(const Problem *p, const Candidate *o, float *features) {
  /* The rows of A and the columns of B that a block loads itself, and not by multicast. */
  double a = least(o->tile_m, p->m) * o->tile_n / o->span_n;
  double b = least(o->tile_n, p->n) * o->tile_m / o->span_m;
  double a_extra = a * straddling(p->a_pitch), b_extra = b * straddling(p->b_pitch);
  double area = o->tile_m * o->tile_n, stored = p->m * p->n / (p->m * p->n + p->k * (p->m + p->n));
  /* How many clusters read each 64 rows of the narrower operand. */
  double readers = 64 * fmax(ceil(p->n / o->span_n) / fmax(p->m, 64),
                             ceil(p->m / o->span_m) / fmax(p->n, 64));
  const float own[OF_TRAFFIC] = {
      logf((a + b) / area), logf((a + b + a_extra + b_extra) / area),
      a_extra / (a + b), b_extra / (a + b),
      stored, stored * straddling(p->n) * 64 / fmax(8, least(o->tile_n, p->n)),
      stored * !divides(64, o->tile_n), capped_log(p->k, 64), capped_log(fmax(1, readers), 128),
  };
  memcpy(features, own, sizeof own);
}

static void describe(const Problem *p, const Candidate *o, const Estimate *e, float *features) {
  describe_schedule(p, o, e, features);
  for (int i = 0; i < TRAITS; i++) features[OF_SCHEDULE + i] = (float)o->traits[i];
  describe_traffic(p, o, features + OF_SCHEDULE + TRAITS);
}

/* `in` may be `out`. */
static inline void layer(const float (*weights)[WIDTH], int count, const float *in, float *out) {
  typedef float Eight __attribute__((vector_size(32), aligned(4), may_alias));
  int used[WIDTH], total = 0; /* listed first, as a branch on each input would be mispredicted */
  for (int i = 0; i < count; i++) used[total] = i, total += in[i] != 0;
  Eight sums[WIDTH / 8];
  for (int j = 0; j < WIDTH / 8; j++) sums[j] = ((const Eight *)weights[count])[j];
  for (int i = 0; i < total; i++) {
    const Eight *row = (const Eight *)weights[used[i]];
    for (int j = 0; j < WIDTH / 8; j++) sums[j] += in[used[i]] * row[j];
  }
  memcpy(out, sums, sizeof sums);
  for (int j = 0; j < WIDTH; j++) out[j] = out[j] > 0 ? out[j] : 0;
}

static inline double corrected(double us, const float *features, const Network *network) {
  float units[WIDTH], sum = network->last[WIDTH];
  layer(network->hidden, network->inputs, features, units);
  const float(*weights)[WIDTH] = network->hidden + network->inputs + 1;
  for (int i = 1; i < network->layers; i++, weights += WIDTH + 1) layer(weights, WIDTH, units, units);
  for (int j = 0; j < WIDTH; j++) sum += units[j] * network->last[j];
  return us * expf(sum > MAX_CORRECTION ? MAX_CORRECTION : sum < -MAX_CORRECTION ? -MAX_CORRECTION : sum);
}

/* False unless the weights are those of a network with so many inputs, and two layers or more. */
static int read_network(const float *weights, size_t bytes, size_t inputs, Network *network) {
  size_t ends = ((inputs + 1) * WIDTH + WIDTH + 1) * sizeof(float);
  size_t middle = (WIDTH + 1) * WIDTH * sizeof(float);
  if (inputs > WIDTH || bytes <= ends || (bytes - ends) % middle) return 0;
  *network = (Network){.hidden = (const float(*)[WIDTH])weights,
                       .last = weights + bytes / sizeof(float) - (WIDTH + 1),
                       .inputs = (int)inputs,
                       .layers = 1 + (int)((bytes - ends) / middle)};
  return 1;
}

static void *wrong_sizes(void) {
  PyErr_SetString(PyExc_ValueError, "the cost model's records have the wrong sizes");
  return NULL;
}

/* What `price` and `features` take: one problem for all the candidates, or one each. */
typedef struct {
  const Problem *problems;
  const Candidate *candidates;
  const Coefficients *coefficients;
  Network network; /* it has no inputs if there is none */
  Py_ssize_t count, problem_step, shortlist;
} Inputs;

static int unpack(PyObject *args, Inputs *in) {
  Py_ssize_t problems, candidates, coefficients, network = 0;
  const float *weights = NULL;
  *in = (Inputs){0};
  if (!PyArg_ParseTuple(args, "y#y#y#|y#n", &in->problems, &problems, &in->candidates, &candidates,
                        &in->coefficients, &coefficients, &weights, &network, &in->shortlist)) {
    return 0;
  }
  size_t count = in->count = candidates / sizeof(Candidate);
  in->problem_step = problems != sizeof(Problem);
  if ((size_t)candidates != count * sizeof(Candidate) ||
      (size_t)coefficients != count * sizeof(Coefficients) ||
      (in->problem_step && (size_t)problems != count * sizeof(Problem)) ||
      (network && !read_network(weights, network, FEATURES, &in->network)) ||
      (size_t)in->shortlist > MAX_SHORTLIST) {
    wrong_sizes();
    return 0;
  }
  return 1;
}

static Estimate estimate_one(const Inputs *in, Py_ssize_t i) {
  const Problem *p = in->problems + i * in->problem_step;
  return estimate(p, in->candidates + i, in->coefficients + i, tiling_of(p, in->candidates + i));
}

static double price_one(const Inputs *in, Py_ssize_t i) {
  Estimate e = estimate_one(in, i);
  if (!in->network.inputs || isinf(e.us)) return e.us;
  float features[FEATURES];
  describe(in->problems + i * in->problem_step, in->candidates + i, &e, features);
  return corrected(e.us, features, &in->network);
}

static inline int has_same_tiles(const Candidate *x, const Candidate *y) {
  return x->span_m == y->span_m && x->span_n == y->span_n && x->tile_k == y->tile_k;
}

typedef struct {
  double us;
  Py_ssize_t index;
} Ranked;

/* Lists the `most` least estimates that are under `limit`, in order, and returns their number. */
static inline Py_ssize_t rank(const Inputs *in, Py_ssize_t most, double limit, Ranked *best) {
  Py_ssize_t kept = 0;
  Tiling t = {0};
  for (Py_ssize_t i = 0; i < in->count; i++) {
    const Problem *p = in->problems + i * in->problem_step;
    const Candidate *o = in->candidates + i;
    const Coefficients *c = in->coefficients + i;
    if (!i || in->problem_step || !has_same_tiles(o, o - 1)) t = tiling_of(p, o);
    if (kept == most) limit = best[kept - 1].us;
    if (exceeds(p, o, c, t, limit)) continue;
    double us = estimate(p, o, c, t).us;
    if (us >= limit) continue;
    Py_ssize_t place = kept;
    for (; place > 0 && us < best[place - 1].us; place--) best[place] = best[place - 1];
    best[place] = (Ranked){us, i};
    kept += kept < most;
  }
  return kept;
}

/* Only the candidates that the estimate ranks first go through the network. The rest cost infinity.
 * If it finds them all slower than the next estimate, the list goes on until one is not. */
WITH_AVX2 static void price_shortlist(const Inputs *in, double *times) {
  Ranked best[MAX_SHORTLIST + 1];
  double fastest = INFINITY;
  for (Py_ssize_t i = 0; i < in->count; i++) times[i] = INFINITY;
  Py_ssize_t kept = rank(in, in->shortlist, INFINITY, best), i = 0;
  for (; i < kept; i++) fastest = least(fastest, times[best[i].index] = price_one(in, best[i].index));
  if (kept < in->shortlist || fastest <= best[kept - 1].us) return;
  kept = rank(in, MAX_SHORTLIST, fastest, best);
  for (; i < kept && best[i].us < fastest; i++) {
    fastest = least(fastest, times[best[i].index] = price_one(in, best[i].index));
  }
}

WITH_AVX2 static void price_all(const Inputs *in, double *times) {
  for (Py_ssize_t i = 0; i < in->count; i++) times[i] = price_one(in, i);
}

static PyObject *price(PyObject *module, PyObject *args) {
  (void)module;
  Inputs in;
  PyObject *result;
  if (!unpack(args, &in) || !(result = PyBytes_FromStringAndSize(NULL, in.count * sizeof(double)))) {
    return NULL;
  }
  double *times = (double *)PyBytes_AsString(result);
  /* The tuner prices long lists, while another thread must keep its GPU busy. */
  PyThreadState *thread = in.shortlist ? NULL : PyEval_SaveThread();
  (in.shortlist ? price_shortlist : price_all)(&in, times);
  if (thread) PyEval_RestoreThread(thread);
  return result;
}

static PyObject *features(PyObject *module, PyObject *args) {
  (void)module;
  Inputs in;
  PyObject *result;
  if (!unpack(args, &in) ||
      !(result = PyBytes_FromStringAndSize(NULL, in.count * FEATURES * sizeof(float)))) {
    return NULL;
  }
  float *rows = (float *)PyBytes_AsString(result);
  for (Py_ssize_t i = 0; i < in.count; i++) {
    Estimate e = estimate_one(&in, i);
    describe(in.problems + i * in.problem_step, in.candidates + i, &e, rows + i * FEATURES);
  }
  return result;
}

WITH_AVX2 static void correct_all(const double *estimates, const float *rows, size_t count,
                                  const Network *network, double *times) {
  for (size_t i = 0; i < count; i++) {
    double us = estimates[i];
    times[i] = isinf(us) ? us : corrected(us, rows + i * network->inputs, network);
  }
}

/* For an op whose estimates and features are computed in Python. */
static PyObject *correct(PyObject *module, PyObject *args) {
  (void)module;
  const double *estimates;
  const float *rows, *weights;
  Py_ssize_t estimate_bytes, row_bytes, weight_bytes;
  if (!PyArg_ParseTuple(args, "y#y#y#", &estimates, &estimate_bytes, &rows, &row_bytes, &weights,
                        &weight_bytes)) {
    return NULL;
  }
  Network network;
  size_t count = estimate_bytes / sizeof(double);
  if (count && (row_bytes % (count * sizeof(float)) ||
                !read_network(weights, weight_bytes, row_bytes / sizeof(float) / count, &network))) {
    return wrong_sizes();
  }
  PyObject *result = PyBytes_FromStringAndSize(NULL, count * sizeof(double));
  if (!result) return NULL;
  double *times = (double *)PyBytes_AsString(result);
  PyThreadState *thread = PyEval_SaveThread();
  correct_all(estimates, rows, count, &network, times);
  PyEval_RestoreThread(thread);
  return result;
}

static PyMethodDef methods[] = {
    {"price", price, METH_VARARGS,
     "price(problems, candidates, coefficients, network=b'', shortlist=0) -> a double a candidate"},
    {"features", features, METH_VARARGS,
     "features(problems, candidates, coefficients) -> the network's float inputs, a row a candidate"},
    {"correct", correct, METH_VARARGS,
     "correct(estimates, features, network) -> the estimates, each corrected by its row of floats"},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "quack_aot._cost", .m_methods = methods};

PyMODINIT_FUNC PyInit__cost(void) { return PyModuleDef_Init(&definition); }
