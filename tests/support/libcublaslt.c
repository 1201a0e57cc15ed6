/* A cuBLASLt that multiplies on the CPU, by what its descriptors say, and refuses what the real one
 * documents as invalid. With -DREAL_HEADER it takes its types and values from NVIDIA's header. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef REAL_HEADER
#include <cublasLt.h>
#else
typedef int cublasStatus_t, cudaDataType, cublasComputeType_t, cublasLtMatmulDescAttributes_t,
    cublasLtMatrixLayoutAttribute_t, cublasLtMatmulPreferenceAttributes_t;
typedef void *cublasLtHandle_t, *cublasLtMatmulDesc_t, *cublasLtMatrixLayout_t,
    *cublasLtMatmulPreference_t, *cudaStream_t;
typedef struct { uint64_t data[8]; } cublasLtMatmulAlgo_t;
typedef struct {
  cublasLtMatmulAlgo_t algo;
  size_t workspaceSize;
  cublasStatus_t state;
  float wavesCount;
  int reserved[4];
} cublasLtMatmulHeuristicResult_t;
enum { CUBLAS_STATUS_INVALID_VALUE = 7, CUBLAS_STATUS_NOT_SUPPORTED = 15 };
enum { CUDA_R_32F = 0, CUDA_R_16F = 2, CUDA_R_16BF = 14, CUBLAS_COMPUTE_32F = 68, CUBLAS_OP_T = 1 };
enum { CUBLASLT_MATMUL_DESC_TRANSA = 3, CUBLASLT_MATMUL_DESC_TRANSB };
enum { CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT = 5, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET };
enum { CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2, CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE = 4 };
enum {
  CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = 1,
  CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK = 3,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 5,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
  CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES
};
#endif

typedef struct { int32_t transa, transb; } Operation;
typedef struct { int32_t type, batch; int64_t rows, cols, ld, step; } Layout;
typedef struct { uint64_t workspace; uint32_t schemes, alignments[4]; } Preference;

/* The heuristic's order. A test switches each off by its bit in `offers`. */
enum { PLAIN, IDLE, WRONG, REFUSED, NARROW_SPLIT, WIDE_SPLIT, UNUSABLE, ALGOS };
enum { SPLIT_BYTES = 64 << 20 };

int offers, heuristic_status, descriptors, last_algo;
uint32_t alignments[4];
void *last_stream;

#define REQUIRE(x) if (!(x)) return CUBLAS_STATUS_INVALID_VALUE
#define CREATE(type, ...) \
  (descriptors++, *made = memcpy(malloc(sizeof(type)), &(type){__VA_ARGS__}, sizeof(type)), 0)
#define DESTROY(x) (descriptors--, free(x), 0)
#define SET(name, field) \
  if (attribute == name && size == sizeof(field)) return memcpy(&field, value, size), 0

size_t cublasLtGetVersion(void) { return 130102; }

cublasStatus_t cublasLtCreate(cublasLtHandle_t *made) { return *made = (void *)&offers, 0; }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *made, cublasComputeType_t compute,
                                        cudaDataType scale) {
  REQUIRE(compute == CUBLAS_COMPUTE_32F && scale == CUDA_R_32F);
  return CREATE(Operation, 0, 0);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *made, cudaDataType type,
                                          uint64_t rows, uint64_t cols, int64_t ld) {
  REQUIRE(type == CUDA_R_32F || type == CUDA_R_16F || type == CUDA_R_16BF);
  REQUIRE(ld >= (int64_t)rows);
  return CREATE(Layout, type, 1, rows, cols, ld, 0);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *made) {
  return CREATE(Preference, 0, 7, {256, 256, 256, 256});
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t x) { return DESTROY(x); }
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t x) { return DESTROY(x); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t x) { return DESTROY(x); }

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t x,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void *value, size_t size) {
  SET(CUBLASLT_MATMUL_DESC_TRANSA, ((Operation *)x)->transa);
  SET(CUBLASLT_MATMUL_DESC_TRANSB, ((Operation *)x)->transb);
  return CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t x,
                                                cublasLtMatrixLayoutAttribute_t attribute,
                                                const void *value, size_t size) {
  SET(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, ((Layout *)x)->batch);
  SET(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, ((Layout *)x)->step);
  return CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void *value, size_t size) {
  Preference *x = (Preference *)preference;
  SET(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, x->workspace);
  SET(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, x->schemes);
  SET(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, x->alignments[0]);
  SET(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, x->alignments[1]);
  SET(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, x->alignments[2]);
  SET(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, x->alignments[3]);
  return CUBLAS_STATUS_INVALID_VALUE;
}

static int64_t rows(const Layout *x, int op) { return op == CUBLAS_OP_T ? x->cols : x->rows; }
static int64_t cols(const Layout *x, int op) { return op == CUBLAS_OP_T ? x->rows : x->cols; }

static int agree(const Operation *op, const Layout *a, const Layout *b, const Layout *c,
                 const Layout *d) {
  return rows(a, op->transa) == d->rows && cols(b, op->transb) == d->cols &&
         cols(a, op->transa) == rows(b, op->transb) && a->batch == d->batch &&
         b->batch == d->batch && a->type == b->type && !memcmp(c, d, sizeof *d) &&
         (d->type == a->type || d->type == CUDA_R_32F);
}

static int64_t place(const Layout *x, int op, int64_t batch, int64_t i, int64_t j) {
  return batch * x->step + (op == CUBLAS_OP_T ? j + i * x->ld : i + j * x->ld);
}

static float load(const void *base, int type, int64_t at) {
  if (type == CUDA_R_32F) return ((const float *)base)[at];
  if (type == CUDA_R_16F) return ((const _Float16 *)base)[at];
  return (union { uint32_t bits; float x; }){(uint32_t)((const uint16_t *)base)[at] << 16}.x;
}

static void store(void *base, int type, int64_t at, float x) {
  uint32_t bits = (union { float x; uint32_t bits; }){x}.bits;
  if (type == CUDA_R_32F) ((float *)base)[at] = x;
  else if (type == CUDA_R_16F) ((_Float16 *)base)[at] = x;
  else ((uint16_t *)base)[at] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t handle, cublasLtMatmulDesc_t op, cublasLtMatrixLayout_t a,
    cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
    cublasLtMatmulPreference_t preference, int wanted, cublasLtMatmulHeuristicResult_t results[],
    int *count) {
  const Preference *x = (Preference *)preference;
  REQUIRE((void *)handle == &offers && wanted > 0);
  REQUIRE(agree((void *)op, (void *)a, (void *)b, (void *)c, (void *)d));
  if (heuristic_status) return heuristic_status;
  memcpy(alignments, x->alignments, sizeof alignments);
  *count = 0;
  for (int i = 0; i < ALGOS && *count < wanted; i++) {
    uint32_t scheme = i == NARROW_SPLIT ? CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE
                      : i == WIDE_SPLIT ? CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE : 0;
    size_t bytes = scheme ? SPLIT_BYTES : 0;
    if (!(offers >> i & 1) || scheme & ~x->schemes || bytes > x->workspace) continue;
    results[(*count)++] = (cublasLtMatmulHeuristicResult_t){
        {{[0] = bytes, [7] = i}}, bytes, i == UNUSABLE ? CUBLAS_STATUS_NOT_SUPPORTED : 0, 1, {0}};
  }
  return *count ? 0 : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                              const void *alpha, const void *A, cublasLtMatrixLayout_t of_a,
                              const void *B, cublasLtMatrixLayout_t of_b, const void *beta,
                              const void *C, cublasLtMatrixLayout_t of_c, void *D,
                              cublasLtMatrixLayout_t of_d, const cublasLtMatmulAlgo_t *algo,
                              void *workspace, size_t workspace_bytes, cudaStream_t stream) {
  const Operation *op = (void *)operation;
  const Layout *a = (void *)of_a, *b = (void *)of_b, *d = (void *)of_d;
  REQUIRE((void *)handle == &offers && agree(op, a, b, (void *)of_c, d));
  REQUIRE(workspace && workspace_bytes >= algo->data[0]);
  last_algo = algo->data[7], last_stream = stream;
  if (last_algo == REFUSED) return CUBLAS_STATUS_NOT_SUPPORTED;
  if (last_algo == IDLE) return 0;
  for (int64_t l = 0; l < d->batch; l++)
    for (int64_t j = 0; j < d->cols; j++)
      for (int64_t i = 0; i < d->rows; i++) {
        float sum = 0, of_old = *(const float *)beta;
        for (int64_t k = last_algo == WRONG; k < cols(a, op->transa); k++)
          sum += load(A, a->type, place(a, op->transa, l, i, k)) *
                 load(B, b->type, place(b, op->transb, l, k, j));
        int64_t at = place(d, 0, l, i, j);
        sum = *(const float *)alpha * sum + (of_old ? of_old * load(C, d->type, at) : 0);
        store(D, d->type, at, sum);
      }
  return 0;
}
