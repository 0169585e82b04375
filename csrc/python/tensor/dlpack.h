/* The parts of DLPack 1.3 that we use. A test compiles them against the real dlpack.h. */
#ifndef OST_PYTHON_TENSOR_DLPACK_H
#define OST_PYTHON_TENSOR_DLPACK_H

#include <stdint.h>

enum { OST_DL_MAJOR_VERSION = 1 };
enum { OST_DL_CPU = 1, OST_DL_CUDA = 2, OST_DL_CUDA_HOST = 3, OST_DL_CUDA_MANAGED = 13 };
enum { OST_DL_READ_ONLY = 1, OST_DL_IS_COPIED = 2 };

enum {
    OST_DL_INT = 0,
    OST_DL_UINT = 1,
    OST_DL_FLOAT = 2,
    OST_DL_BFLOAT = 4,
    OST_DL_COMPLEX = 5,
    OST_DL_BOOL = 6,
    OST_DL_FIRST_FLOAT8 = 7,
    OST_DL_LAST_FLOAT8 = 14,
};

typedef struct {
    uint32_t major, minor;
} ost_dl_version;

typedef struct {
    uint8_t code, bits;
    uint16_t lanes;
} ost_dl_dtype;

typedef struct {
    void *data;
    int32_t device_type, device_id;
    int32_t ndim;
    ost_dl_dtype dtype;
    int64_t *shape;
    int64_t *strides; /* in elements; may be NULL */
    uint64_t byte_offset;
} ost_dl_tensor;

typedef struct ost_dl_managed {
    ost_dl_version version;
    void *context;
    void (*deleter)(struct ost_dl_managed *self); /* may be NULL */
    uint64_t flags;
    ost_dl_tensor tensor;
} ost_dl_managed;

typedef struct ost_dl_unversioned {
    ost_dl_tensor tensor;
    void *context;
    void (*deleter)(struct ost_dl_unversioned *self);
} ost_dl_unversioned;

/* What `__dlpack_c_exchange_api__` points to. Its functions return 0, or set an exception. */
typedef struct {
    ost_dl_version version;
    void *older_table;
    /* This one sets no exception, but calls `set_error`. */
    int (*allocate)(ost_dl_tensor *prototype, ost_dl_managed **made, void *context,
                    void (*set_error)(void *context, const char *kind, const char *message));
    int (*export_tensor)(void *object, ost_dl_managed **exported);
    void *import_tensor;
    void *borrow_tensor;
    int (*current_stream)(int32_t device_type, int32_t device_id, void **stream);
} ost_dl_exchange;

#endif
