/* The extension module. It reads Python's settings, runs without the GIL, and returns the records.
 *
 * The other files are compiled as parts of this one, so that the compiler can inline them all.
 */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "types.h"

#include "memory.c"
#include "events.c"
#include "links.c"
#include "step.c"
#include "eviction.c"
#include "kv_cache.c"
#include "decode_batch.c"
#include "sglang_scheduler.c"
#include "scheduler.c"
#include "replica.c"
#include "replica_pool.c"
#include "cluster.c"

/* ---- Reading settings. After an error the readers do nothing, so one check at the end serves.
 * ---- */

#define MOST_ARRAYS 64

/* The arrays that a run has borrowed. */
typedef struct {
    Py_buffer views[MOST_ARRAYS];
    int count;
} Borrowed;

static PyObject *item(PyObject *settings, const char *name) {
    if (PyErr_Occurred()) return NULL;
    PyObject *value = PyDict_Check(settings) ? PyDict_GetItemString(settings, name) : NULL;
    return value ? value : PyErr_Format(PyExc_KeyError, "The compiled loop needs '%s'.", name);
}

static void read_int(Borrowed *borrowed, PyObject *value, Int *field) {
    if (value) *field = PyLong_AsLongLong(value);
}

static void read_double(Borrowed *borrowed, PyObject *value, double *field) {
    if (value) *field = PyFloat_AsDouble(value);
}

/* The items of a contiguous array, whose type must be one of `codes`, as `struct` names them. */
static void *borrow(Borrowed *borrowed, PyObject *value, const char *codes, Int size, Int *count) {
    if (!value) return NULL;
    if (borrowed->count == MOST_ARRAYS) return PyErr_NoMemory();
    Py_buffer *view = &borrowed->views[borrowed->count];
    if (PyObject_GetBuffer(value, view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT)) return NULL;
    borrowed->count++;
    if (view->itemsize != size || !strchr(codes, view->format[0]))
        return PyErr_Format(PyExc_TypeError, "An array has type '%s', not '%s'.", view->format,
                            codes);
    *count = view->len / size;
    return view->buf;
}

#define ARRAY_READER(name, Array, codes)                                              \
    static void name(Borrowed *borrowed, PyObject *value, Array *field) {             \
        field->at = borrow(borrowed, value, codes, sizeof *field->at, &field->count); \
    }
ARRAY_READER(read_ints, Ints, "lq")
ARRAY_READER(read_small_ints, SmallInts, "il")
ARRAY_READER(read_floats, Floats, "d")
ARRAY_READER(read_flags, Flags, "?")

/* Sets a field of `to` from the item of its name in the dictionary `from`. */
#define READ(name)                  \
    _Generic(to->name,              \
        Int: read_int,              \
        double: read_double,        \
        Ints: read_ints,            \
        SmallInts: read_small_ints, \
        Floats: read_floats,        \
        Flags: read_flags)(borrowed, item(from, #name), &to->name)

static void read_costs(Borrowed *borrowed, PyObject *from, StepLookups *to) {
    READ(decode_tokens_ps), READ(prefill_tokens_ps), READ(outputs_ps), READ(decode_base_ps);
    READ(prefill_base_ps), READ(host_serial_ps), READ(host_overlapped_ps), READ(decode_slopes_ps);
    READ(prefill_slopes_ps), READ(knots), READ(cross_dp_sizes), READ(cross_dp_ps), READ(ranks);
    READ(decode_query_len), READ(pass_tokens), READ(decode_graph_tokens),
        READ(prefill_graph_tokens);
    READ(prefill_launch_ps), READ(token_ps), READ(decode_pieces_ps), READ(prefill_pieces_ps);
    READ(eager_ps), READ(eager_decode_ps), READ(eager_prefill_ps), READ(eager_pass_ps);
    READ(images_ps), READ(eager_images_ps), READ(prompt_token_ps);
    READ(mixed_share), READ(reread_saving);
    Int rows = to->knots.count + 1;
    if (!PyErr_Occurred()
        && (to->decode_slopes_ps.count != rows * to->decode_base_ps.count
            || to->prefill_slopes_ps.count != rows * to->prefill_base_ps.count))
        PyErr_SetString(PyExc_ValueError, "Attention's slopes must be as long as its base times.");
}

static void read_kv_cache(Borrowed *borrowed, PyObject *from, KVCacheSettings *to) {
    READ(size_bytes), READ(slots), READ(block_length), READ(full_block_bytes), READ(block_bytes);
    READ(state_bytes), READ(page_tokens), READ(page_bytes), READ(reserves_output);
    READ(reserved_length), READ(knots), READ(window_knots), READ(window_block_bytes);
}

static void read_prefixes(Borrowed *borrowed, PyObject *from, PrefixSettings *to) {
    READ(is_on), READ(is_divisible), READ(page_tokens), READ(token_bytes), READ(shared_token_bytes);
    READ(state_bytes), READ(tokens_per_state), READ(state_ratio), READ(block_tokens);
}

static void read_scheduler(Borrowed *borrowed, PyObject *from, SchedulerSettings *to) {
    READ(max_batched_tokens), READ(prefill_first), READ(is_chunked), READ(lookahead_steps);
    READ(projects_peak), READ(context), READ(tokens_per_step);
}

static void read_router(Borrowed *borrowed, PyObject *from, RouterSettings *to) {
    READ(is_round_robin), READ(is_prefix_aware), READ(cache_tokens), READ(max_imbalance);
    READ(slack_requests);
}

static void read_tier(Borrowed *borrowed, PyObject *from, TierSettings *to) {
    READ(has_cache), READ(capacity_bytes), READ(links_bytes_per_s), READ(latency_s);
}

static void read_port(Borrowed *borrowed, PyObject *from, PortSettings *to) {
    READ(gpus), READ(extra_state_bytes), READ(bytes_per_s), READ(latency_s);
}

static void read_pool(Borrowed *borrowed, PyObject *from, Pool *to) {
    READ(replicas), READ(stages);
    read_costs(borrowed, item(from, "costs"), &to->costs);
    read_kv_cache(borrowed, item(from, "kv_cache"), &to->kv_cache);
    read_prefixes(borrowed, item(from, "prefixes"), &to->prefixes);
    read_tier(borrowed, item(from, "tier"), &to->tier);
    read_scheduler(borrowed, item(from, "scheduler"), &to->scheduler);
    read_router(borrowed, item(from, "router"), &to->router_settings);
    read_router(borrowed, item(from, "engine_router"), &to->engine_router_settings);
    read_port(borrowed, item(from, "port"), &to->port);
    if (!PyErr_Occurred() && (to->replicas < 1 || to->stages < 1))
        PyErr_SetString(PyExc_ValueError, "A pool needs at least one replica.");
}

static void read_requests(Borrowed *borrowed, PyObject *from, Requests *to) {
    READ(arrival_s), READ(delay_s), READ(input_tokens), READ(prompt_lengths), READ(final_lengths);
    READ(rejected), READ(concurrency), READ(counts_streams), READ(conversations),
        READ(block_starts);
    READ(blocks), READ(block_tokens), READ(output_blocks), READ(watch_counts);
    Int count = to->arrival_s.count;
    if (!PyErr_Occurred()
        && (to->input_tokens.count != count || to->final_lengths.count != count
            || (to->block_starts.count && to->block_starts.count != count + 1)))
        PyErr_SetString(PyExc_ValueError, "A workload's columns must be equally long.");
}

static void read_metrics(Borrowed *borrowed, PyObject *from, RequestMetrics *to) {
    READ(queued_ps), READ(admitted_ps), READ(prefilled_ps), READ(first_token_ps), READ(finished_ps);
    READ(fetching_ps), READ(streams), READ(engines), READ(cached_tokens);
}

/* ---- Calls to Python during a run, which take the GIL for as long as they last ---- */

static bool call_watch(Sim *sim) {
    PyEval_RestoreThread(sim->thread);
    PyObject *answer =
        PyObject_CallFunction(sim->watch, "dL", sim->now_ps, (long long)sim->num_sent);
    int stops = answer ? PyObject_IsTrue(answer) : -1;
    Py_XDECREF(answer);
    sim->thread = PyEval_SaveThread();
    if (stops < 0) fail(sim, PYTHON_RAISED);
    return stops;
}

/* Lets Ctrl-C end a long run. */
static void check_signals(Sim *sim) {
    PyEval_RestoreThread(sim->thread);
    int has_raised = PyErr_CheckSignals();
    sim->thread = PyEval_SaveThread();
    if (has_raised) fail(sim, PYTHON_RAISED);
}

/* ---- Results ---- */

#define AS_BYTES(vector) \
    PyBytes_FromStringAndSize((char *)(vector).items, (vector).count * sizeof *(vector).items)

/* A pool's step log, engine by engine. Each engine's rows are freed once they are copied. */
static PyObject *joined_log(const Pool *pool) {
    Int engines = pool->replicas * pool->stages, rows = 0;
    for (Int index = 0; index < engines; index++) rows += pool->engines[index].log.count;
    PyObject *log = PyByteArray_FromStringAndSize(NULL, rows * sizeof(StepRow));
    if (!log || !rows) return log;
    StepRow *end = (StepRow *)PyByteArray_AS_STRING(log);
    for (const Replica *engine = pool->engines; engine < pool->engines + engines; engine++) {
        if (engine->log.count) memcpy(end, engine->log.items, engine->log.count * sizeof *end);
        end += engine->log.count;
        discard(engine->log.items);
    }
    return log;
}

static PyObject *results(Sim *sim) {
    if (sim->outcome == PYTHON_RAISED) return NULL;
    if (sim->outcome == OUT_OF_MEMORY) return PyErr_NoMemory();
    if (sim->outcome == BEYOND_LOOKUPS)
        return PyErr_Format(PyExc_IndexError, "A step is larger than the lookups of its costs.");
    return Py_BuildValue("dL(LL)NN(NN)", sim->now_ps, (long long)sim->preemptions,
                         (long long)sim->hit_tokens, (long long)sim->tier_hit_tokens,
                         AS_BYTES(sim->stalls), AS_BYTES(sim->transfers),
                         joined_log(&sim->pools[0]), joined_log(&sim->pools[1]));
}

static void simulate_until_exit(Sim *sim) {
    if (!setjmp(sim->exit)) simulate(sim);
}

static PyObject *run(PyObject *module, PyObject *arguments) {
    PyObject *requests, *metrics, *watch, *pools[2] = {NULL, NULL}, *result = NULL;
    int leap, record;
    if (!PyArg_ParseTuple(arguments, "OOppOO|O", &requests, &metrics, &leap, &record, &watch,
                          &pools[0], &pools[1]))
        return NULL;
    Sim sim = {.leap = leap, .record = record, .watch = watch, .num_pools = pools[1] ? 2 : 1};
    sim.allocations = (Allocation){&sim.allocations, &sim.allocations};
    Borrowed borrowed = {.count = 0};
    read_requests(&borrowed, requests, &sim.requests);
    read_metrics(&borrowed, metrics, &sim.metrics);
    for (Int pool = 0; pool < sim.num_pools; pool++)
        read_pool(&borrowed, pools[pool], &sim.pools[pool]);
    if (!PyErr_Occurred()) {
        sim.thread = PyEval_SaveThread();
        simulate_until_exit(&sim);
        PyEval_RestoreThread(sim.thread);
        result = results(&sim);
    }
    discard_all(&sim);
    while (borrowed.count) PyBuffer_Release(&borrowed.views[--borrowed.count]);
    return result;
}

static PyMethodDef methods[] = {
    {"run", run, METH_VARARGS,
     "run(requests, metrics, leap, record, watch, *pools)\n\n"
     "Fills the arrays of `metrics`. Returns the time of the end, the preemptions, the tokens "
     "that\n"
     "hit each prefix cache, and as bytes the stalls, the transfers and each pool's step log."},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_loop", .m_methods = methods};

PyMODINIT_FUNC PyInit__loop(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module
        && PyModule_AddStringConstant(module, "SOURCES_DIGEST", Py_STRINGIFY(SOURCES_DIGEST)))
        Py_CLEAR(module);
    return module;
}
