/* Reductions that the program makes: a sum of inputs that are first multiplied by a scalar. */
#include "library.h"

typedef struct {
    const communicator *comm; /* NULL once it is destroyed */
    ncclDataType_t type;
    uint64_t scalar;
} premultiplier;

static STANDIN_LIST(premultiplier) operators;

static ncclResult_t find(const char *call, const communicator *comm, ncclRedOp_t op,
                         premultiplier **found)
{
    const size_t index = (size_t)op - ncclNumOps;
    if (index >= operators.count || operators.items[index].comm != comm)
        return refuse(ncclInvalidArgument, "%s: invalid reduction operation %d", call, op);
    *found = &operators.items[index];
    return ncclSuccess;
}

ncclResult_t operator_resolve(operation *op)
{
    const char *name = op_name(op->call.kind);
    premultiplier *found;
    if ((unsigned)op->call.reduction <= ncclAvg)
        return ncclSuccess;
    STANDIN_TRY(find(name, op->comm, op->call.reduction, &found));
    if (found->type != op->call.type)
        return refuse(ncclInvalidArgument, "%s: the operator was made for another type", name);
    op->call.reduction = ncclSum;
    op->call.traits |= PREMULTIPLIED;
    op->scalar = found->scalar;
    return ncclSuccess;
}

char *operator_premultiply(const operation *op, const char *input)
{
    const size_t size = type_size(op->call.type), bytes = op->call.count * size;
    char *product = standin_alloc(bytes);
    for (size_t at = 0; at < bytes; at += size)
        memcpy(product + at, &op->scalar, size);
    signature multiplying = op->call;
    multiplying.reduction = ncclProd;
    reduce(&multiplying, (const char *[]){input, product}, 2, product);
    return product;
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t datatype,
                                      ncclScalarResidence_t residence, ncclComm_t comm)
{
    STANDIN_LOCKED;
    communicator *owner;
    STANDIN_TRY(library_enter(__func__));
    STANDIN_TRY(comm_find(__func__, comm, &owner));
    STANDIN_TRY(comm_check_ready(__func__, owner));
    if (residence != ncclScalarHostImmediate)
        return refuse(ncclInvalidArgument, "%s: the stand-in reads scalars on the host", __func__);
    premultiplier made = {.comm = owner, .type = datatype};
    memcpy(&made.scalar, scalar, type_size(datatype));
    *op = (ncclRedOp_t)(ncclNumOps + operators.count);
    STANDIN_PUSH(operators, made);
    standin_count("operators", 1);
    return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm)
{
    STANDIN_LOCKED;
    communicator *owner;
    premultiplier *found;
    STANDIN_TRY(library_enter(__func__));
    STANDIN_TRY(comm_find(__func__, comm, &owner));
    STANDIN_TRY(find(__func__, owner, op, &found));
    found->comm = NULL;
    standin_count("operators", -1);
    return ncclSuccess;
}
