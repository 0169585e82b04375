/* Reads a thread's Python frames. Every reference is borrowed, and valid until Python code runs.
 *
 * From Python 3.11 on, the public functions make an object for each frame that they return, which
 * takes several times as long. So on the releases whose internal header has been checked,
 * this reads the interpreter's own frames. */
#ifndef OST_PYTHON_FRAMES_H
#define OST_PYTHON_FRAMES_H

#include "python/module.h"

#if PY_VERSION_HEX >= 0x030B0000 && PY_VERSION_HEX < 0x030F0000

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wconversion"
#pragma GCC diagnostic ignored "-Wsign-conversion"
#pragma GCC diagnostic ignored "-Wunused-parameter"
#define Py_BUILD_CORE
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#else
#include <internal/pycore_frame.h>
#endif
#undef Py_BUILD_CORE
#pragma GCC diagnostic pop

typedef _PyInterpreterFrame ost_py_frame;

static inline ost_py_frame *ost_py_frame_innermost(PyThreadState *thread)
{
#if PY_VERSION_HEX >= 0x030D0000
    return thread->current_frame;
#else
    /* A native thread lists its new state, without the GIL, before it has filled it in. */
    return thread->cframe ? thread->cframe->current_frame : NULL;
#endif
}

static inline ost_py_frame *ost_py_frame_caller(ost_py_frame *frame)
{
    return frame->previous;
}

/* It may be no code object unless the frame is complete. */
static inline PyObject *ost_py_frame_code(ost_py_frame *frame)
{
#if PY_VERSION_HEX >= 0x030E0000
    return PyStackRef_AsPyObjectBorrow(frame->f_executable);
#elif PY_VERSION_HEX >= 0x030D0000
    return frame->f_executable;
#else
    return (PyObject *)frame->f_code;
#endif
}

/* Tells apart the instructions of one code object. */
static inline uintptr_t ost_py_frame_instruction(ost_py_frame *frame)
{
#if PY_VERSION_HEX >= 0x030D0000
    return (uintptr_t)frame->instr_ptr;
#else
    return (uintptr_t)frame->prev_instr;
#endif
}

/* False for a frame of the interpreter's own, which no traceback would show. The rest of the
 * functions need a complete frame. */
static inline bool ost_py_frame_is_complete(ost_py_frame *frame)
{
#if PY_VERSION_HEX >= 0x030C0000 && PY_VERSION_HEX < 0x030D0000
    if (frame->owner == FRAME_OWNED_BY_CSTACK)
        return false;
#endif
    return !_PyFrame_IsIncomplete(frame);
}

static inline int ost_py_frame_line(ost_py_frame *frame)
{
    return PyCode_Addr2Line((PyCodeObject *)ost_py_frame_code(frame),
                            _PyInterpreterFrame_LASTI(frame) * (int)sizeof(_Py_CODEUNIT));
}

static inline PyObject *ost_py_frame_globals(ost_py_frame *frame)
{
    return frame->f_globals;
}

#else

#include <frameobject.h>

typedef PyFrameObject ost_py_frame;

/* A running frame keeps all of these objects alive. */
static inline void *ost_py_frame_borrow(void *object)
{
    Py_XDECREF(object);
    return object;
}

static inline ost_py_frame *ost_py_frame_innermost(PyThreadState *thread)
{
    return ost_py_frame_borrow(PyThreadState_GetFrame(thread));
}

static inline ost_py_frame *ost_py_frame_caller(ost_py_frame *frame)
{
    return ost_py_frame_borrow(PyFrame_GetBack(frame));
}

static inline PyObject *ost_py_frame_code(ost_py_frame *frame)
{
    return ost_py_frame_borrow(PyFrame_GetCode(frame));
}

static inline uintptr_t ost_py_frame_instruction(ost_py_frame *frame)
{
#if PY_VERSION_HEX >= 0x030B0000
    return (uintptr_t)PyFrame_GetLasti(frame);
#else
    return (uintptr_t)frame->f_lasti;
#endif
}

static inline bool ost_py_frame_is_complete(ost_py_frame *Py_UNUSED(frame))
{
    return true;
}

static inline int ost_py_frame_line(ost_py_frame *frame)
{
    return PyFrame_GetLineNumber(frame);
}

static inline PyObject *ost_py_frame_globals(ost_py_frame *frame)
{
#if PY_VERSION_HEX >= 0x030B0000
    return ost_py_frame_borrow(PyFrame_GetGlobals(frame));
#else
    return frame->f_globals;
#endif
}

#endif
#endif
