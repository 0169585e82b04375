#include "python/tools/reshard_args.h"

#include "python/errors.h"
#include "python/tensor/tensor_bytes.h"
#include "python/tools/checkpoint.h"

/* Zeroed memory, or NULL with an exception. */
static void *allocate(Py_ssize_t count, size_t size)
{
    void *memory = PyMem_Calloc((size_t)count, size);
    return memory ? memory : PyErr_NoMemory();
}

static int read_part(PyObject *given, ost_dtype dtype, ost_held_part *part)
{
    PyObject *region, *holders;
    if (!PyArg_Parse(given, "(OO!)", &region, &PyList_Type, &holders) ||
        ost_py_read_region(region, dtype.size, &part->region) < 0 ||
        !(part->holders = allocate(PyList_GET_SIZE(holders), sizeof *part->holders)))
        return -1;
    part->holder_count = (size_t)PyList_GET_SIZE(holders);
    for (size_t i = 0; i < part->holder_count; i++)
        if (!PyArg_Parse(PyList_GET_ITEM(holders, (Py_ssize_t)i), "i", &part->holders[i]))
            return -1;
    return 0;
}

static int read_side(PyObject *given, ost_family_side *side)
{
    const char *type;
    unsigned size;
    PyObject *parts;
    if (!PyArg_Parse(given, "((sI)nO!)", &type, &size, &side->first_tensor, &PyList_Type, &parts) ||
        !(side->parts = allocate(PyList_GET_SIZE(parts), sizeof *side->parts)))
        return -1;
    side->dtype = ost_dtype_named(type, size);
    side->part_count = (size_t)PyList_GET_SIZE(parts);
    for (size_t i = 0; i < side->part_count; i++)
        if (read_part(PyList_GET_ITEM(parts, (Py_ssize_t)i), side->dtype, &side->parts[i]) < 0)
            return -1;
    return 0;
}

int ost_py_reshard_add_family(ost_reshard_plan *plan, PyObject *given)
{
    ost_family family = {0};
    PyObject *source, *target;
    ost_error error;
    const bool is_read = PyArg_Parse(given, "(nOO)", &family.tensor_count, &source, &target) &&
                         read_side(source, &family.sides[OST_SOURCE]) == 0 &&
                         read_side(target, &family.sides[OST_TARGET]) == 0;
    const int result =
        is_read ? ost_py_check(ost_reshard_plan_add(plan, &family, &error), &error) : -1;
    for (const ost_family_side *side = family.sides; side < family.sides + OST_SIDES; side++) {
        for (size_t i = 0; i < side->part_count; i++)
            PyMem_Free(side->parts[i].holders);
        PyMem_Free(side->parts);
    }
    return result;
}

/* The memory is the box itself, or else a flat buffer that holds some of its elements. */
static int read_tensor(PyObject *given, ost_local_tensor *local)
{
    PyObject *object, *shape;
    int64_t offset;
    ost_tensor memory;
    if (!PyArg_Parse(given, "(OnnnO!)", &object, &offset, &local->first, &local->last,
                     &PyTuple_Type, &shape) ||
        ost_py_tensor_bytes_read(object, &memory, &local->stream) < 0 ||
        !(local->dims = allocate(2 * PyTuple_GET_SIZE(shape), sizeof *local->dims)))
        return -1;
    local->ndim = (int32_t)PyTuple_GET_SIZE(shape);
    local->steps = local->dims + local->ndim;
    local->dtype = memory.dtype;
    local->device = memory.device;
    const int64_t spacing = memory.contiguous ? memory.dtype.size : memory.steps[0];
    local->data = memory.data + (offset - local->first) * spacing;
    const bool has_own_steps = !memory.contiguous && memory.ndim > 1;
    int64_t step = spacing;
    for (int32_t k = local->ndim - 1; k >= 0; step *= local->dims[k--]) {
        if (!PyArg_Parse(PyTuple_GET_ITEM(shape, k), "n", &local->dims[k]))
            return -1;
        local->steps[k] = has_own_steps && k < memory.ndim ? memory.steps[k] : step;
    }
    const int64_t count = local->last - local->first;
    if (has_own_steps
            ? count == (int64_t)memory.count &&
                  ost_shape_equal(ost_tensor_shape(&memory), (ost_shape){local->ndim, local->dims})
            : offset >= 0 && offset + count <= (int64_t)memory.count)
        return 0;
    PyErr_SetString(PyExc_ValueError, "a piece of a flat shard does not fit into its buffer");
    return -1;
}

int ost_py_reshard_read_tensors(PyObject *given, ost_side side, ost_reshard_tensors *tensors)
{
    if (!(tensors->tensors[side] = allocate(PyTuple_GET_SIZE(given), sizeof(ost_local_tensor))))
        return -1;
    tensors->counts[side] = (size_t)PyTuple_GET_SIZE(given);
    for (size_t i = 0; i < tensors->counts[side]; i++)
        if (read_tensor(PyTuple_GET_ITEM(given, (Py_ssize_t)i), &tensors->tensors[side][i]) < 0)
            return -1;
    return 0;
}

void ost_py_reshard_free_tensors(ost_reshard_tensors *tensors)
{
    for (int side = 0; side < OST_SIDES; side++) {
        for (size_t i = 0; i < tensors->counts[side]; i++)
            PyMem_Free(tensors->tensors[side][i].dims);
        PyMem_Free(tensors->tensors[side]);
    }
}
