/* StrategyGroupBase and its subclasses: this rank's groups among some rows of ranks. */
#ifndef OST_PYTHON_STRATEGY_STRATEGY_GROUP_H
#define OST_PYTHON_STRATEGY_STRATEGY_GROUP_H

#include "python/module.h"

#include "layout/ranks.h"

typedef enum {
    OST_FIELD_RANK,
    OST_FIELD_LIST_OF_RANKS,
    OST_FIELD_LIST_OF_GROUP,
    OST_FIELD_HANDLES, /* the same as a tuple, which Python code cannot change */
    OST_FIELD_GROUP,
    OST_FIELD_WORLD_SIZE,
    OST_FIELD_TRACKER, /* made at first use */
    /* Only a PPGroup has the rest. */
    OST_FIELD_STAGE,
    OST_FIELD_IS_FIRST_STAGE,
    OST_FIELD_IS_LAST_STAGE,
    OST_FIELD_PREV_RANK,
    OST_FIELD_NEXT_RANK,
    OST_FIELD_P2P_GROUPS,
    OST_FIELD_EMBEDDING_GROUP,
    OST_FIELD_LINKS,   /* for sends and receives: p2p_groups, or groups of one at degree 1 */
    OST_FIELD_CONTROL, /* for `run`: the stages in order, on a channel of their own */
    OST_FIELD_COUNT,
} ost_py_group_field;

/* In the order of p2p_groups. */
enum { OST_SEND_NEXT, OST_SEND_PREV, OST_RECV_NEXT, OST_RECV_PREV, OST_LINK_COUNT };

/* __init__ builds a whole new one and then swaps it in, so a failure changes nothing. */
typedef struct {
    PyObject *fields[OST_FIELD_COUNT]; /* NULL before __init__ */
    int32_t peers[OST_LINK_COUNT];     /* the neighbour's position in each link */
} ost_py_group_state;

typedef struct {
    PyObject_HEAD
    PyObject *dict, *weak_references;
    ost_py_group_state state;
} ost_py_strategy_group;

/* This rank's row, and what its groups are made with. */
typedef struct {
    int32_t rank;
    ost_ranks row;       /* the last that holds the rank, in the order given; empty if none does */
    int32_t longest_row; /* of all rows */
    PyObject *name;      /* for its groups; may be NULL */
    bool keep_order;
    bool has_stages; /* each row is a pipeline */
} ost_py_membership;

extern PyTypeObject *ost_py_StrategyGroupBase, *ost_py_DPGroup, *ost_py_MPGroup,
    *ost_py_ShardingGroup, *ost_py_PPGroup;

/* The default of `keep_order` while a strategy runs its factories. Factories written for Paddle do
 * not pass that argument on, and may copy their rows. */
extern _Thread_local bool ost_py_keeping_order;

#define OST_PY_SUBCLASSABLE (Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_IMMUTABLETYPE)
#define OST_PY_GROUP_SIGNATURE "(list_of_ranks, *, keep_order=False)\n--\n\n"

/* The name of the class of `self`, without its module. */
static inline const char *ost_py_class_name(PyObject *self)
{
    const char *name = Py_TYPE(self)->tp_name, *dot = strrchr(name, '.');
    return dot ? dot + 1 : name;
}

/* Raises the error for an object whose __init__ has not run. Returns NULL. */
PyObject *ost_py_uninitialised(PyObject *self);

/* A PyGetSetDef for a read-only field. */
PyObject *ost_py_strategy_group_get(PyObject *self, void *field);
#define OST_PY_GROUP_PROPERTY(name, field, doc) \
    {name, ost_py_strategy_group_get, NULL, doc, (void *)(intptr_t)(field)}

#endif
