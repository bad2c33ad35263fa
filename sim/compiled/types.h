/* The state of one run. Each struct is the Python class of the same name, whose comments apply. */

#include <math.h>
#include <setjmp.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef int64_t Int;
/* An instant in picoseconds. 64 bits last only 106 days, which a run at a low rate exceeds. */
typedef __int128 Time;

#define PS_PER_S 1e12
#define UNLIMITED ((Int)1 << 62)

/* A list that grows, by `APPEND` of memory.c. */
#define VECTOR(Item)         \
    struct {                 \
        Item *items;         \
        Int count, capacity; \
    }

/* Views of NumPy's arrays. */
typedef struct {
    Int *at, count;
} Ints;
typedef struct {
    double *at;
    Int count;
} Floats;
typedef struct {
    int32_t *at;
    Int count;
} SmallInts;
typedef struct {
    bool *at;
    Int count;
} Flags;

typedef struct Sim Sim;
typedef struct Pool Pool;
typedef struct Replica Replica;
typedef struct Sequence Sequence;
typedef struct Path Path;

/* ---- What Python passes in. `serving/compiled_run.py` fills these by their fields' names. ---- */

/* `StepLookups`. The slopes have a row for each knot, and one for the tokens beyond the last. */
typedef struct {
    Ints decode_tokens_ps, prefill_tokens_ps, outputs_ps, decode_base_ps, prefill_base_ps;
    Ints host_serial_ps, host_overlapped_ps, decode_slopes_ps, prefill_slopes_ps, knots;
    Ints images_ps;
    Floats cross_dp_sizes, cross_dp_ps;
    Int ranks, decode_query_len, pass_tokens, decode_graph_tokens, prefill_graph_tokens;
    Int prefill_launch_ps, token_ps, prompt_token_ps, decode_pieces_ps, prefill_pieces_ps;
    Int eager_ps, eager_decode_ps, eager_prefill_ps, eager_pass_ps, eager_images_ps;
    double mixed_share, reread_saving;
} StepLookups;

/* The constants of `KVCacheManager`. */
typedef struct {
    Int size_bytes, slots, block_length, full_block_bytes, block_bytes, state_bytes;
    Int page_tokens, page_bytes, reserves_output, reserved_length;
    Ints knots, window_knots, window_block_bytes;
} KVCacheSettings;

/* The constants of `PrefixCache`. */
typedef struct {
    Int is_on, is_divisible, page_tokens, token_bytes, shared_token_bytes, state_bytes;
    Int tokens_per_state;
    double state_ratio;
    Ints block_tokens;
} PrefixSettings;

/* The constants of `Scheduler`. */
typedef struct {
    Int max_batched_tokens, prefill_first, is_chunked, lookahead_steps, projects_peak, context;
    double tokens_per_step;
} SchedulerSettings;

/* The arguments of `make_router`. With neither flag, it takes the least loaded. */
typedef struct {
    Int is_round_robin, is_prefix_aware, cache_tokens;
    double max_imbalance, slack_requests;
} RouterSettings;

/* The prefix cache in each replica's offload tier, and the three `tier_links` to it. */
typedef struct {
    Int has_cache, capacity_bytes;
    Floats links_bytes_per_s;
    double latency_s;
} TierSettings;

/* How a pool's KV caches cross to another pool. */
typedef struct {
    Int gpus, extra_state_bytes;
    double bytes_per_s, latency_s;
} PortSettings;

/* The workload and its `Clients`, by request id. */
typedef struct {
    Floats arrival_s, delay_s;
    Ints input_tokens, prompt_lengths, final_lengths;
    Flags rejected;
    Int concurrency, counts_streams;
    Int conversations; /* 0 if no request waits for another */
    /* Request i has the prefix blocks from `block_starts[i]` to `block_starts[i + 1]`. These are
     * empty if no request has any. */
    Ints block_starts, blocks, block_tokens, output_blocks;
    Ints watch_counts;
} Requests;

/* The arrays of `RequestMetrics`, which the run fills. */
typedef struct {
    Floats queued_ps, admitted_ps, prefilled_ps, first_token_ps, finished_ps, fetching_ps, streams;
    Ints engines;
    SmallInts cached_tokens;
} RequestMetrics;

/* ---- Records ---- */

/* A row of a `StepLog`, laid out as `core/records.py` packs it. */
typedef struct __attribute__((packed)) {
    double start_ps;
    int32_t steps;
    double step_ps;
    float increase_ps, wait_ps;
    int32_t engine, decoding;
    int8_t blocked;
    float free_bytes;
    int32_t decodes;
    float decode_attention_ps;
    int32_t prompts, prompt_tokens;
    float prefill_attention_ps;
    int32_t all_prompt_tokens, ends, adapters;
    float transit_bytes, tier_weights_bytes, tier_cache_bytes;
} StepRow;

/* A finished transfer, between two engines by their numbers. A tier has the one after the last. */
typedef struct {
    double source, target, start_ps, end_ps, size_bytes;
} TransferRow;
typedef struct {
    Int request_id, gap_ps;
} Stall;

/* ---- Timers and links ---- */

typedef void Callback(Sim *, void *argument);
typedef struct {
    Time at_ps;
    Int rank; /* orders simultaneous timers, and tells any two apart; never 0 */
    Callback *callback;
    void *argument;
} Timer;

typedef struct {
    double bytes_per_s;
    Int num_transfers;
    VECTOR(Path *) paths; /* those in use, oldest first */
} Link;

typedef struct {
    double end_bytes, size_bytes, start_ps;
    Int order;
    Sequence *sequence;
} Transfer;

struct Path {
    Link *links[3];
    Int num_links, source, target;
    double latency_s;
    Callback *on_arrival; /* gets the transfer's sequence */
    double counter_bytes, bytes_per_ps;
    Time counted_until_ps;
    VECTOR(Transfer) in_flight; /* a heap */
    Int order, timer;
    Int last_sharing; /* the value of `Sim.sharings` when it last got a new rate */
};

/* ---- An engine ---- */

typedef struct {
    Sequence *first, *last;
    Int count;
} Queue;

typedef struct {
    Int end, start, start_bytes, bytes_per_step;
} Forecast;

struct Sequence {
    Queue *queue; /* a sequence is in at most one */
    Sequence *previous, *next;
    Int request_id, num_prefill_tokens, prompt_length, length, final_length;
    Int num_computed_tokens, ready_step, admission_order, clock_offset, knots_passed;
    Int chunk_tokens, chunk_rank; /* of its prompt, in the present batch */
    bool is_new, has_chunk, was_preempted, is_handed_over;
    Time preempted_ps, fetch_start_ps;
    Int tier_tokens; /* of its prompt, that it must fetch from the offload tier */
    Ints prefix_blocks;
    Replica *engine;
    Sequence *remote_kv; /* itself in the prefill engine, until its cache has come from there */
    Forecast forecast;
};

typedef struct Block {
    Int id, size;
    struct Block *older, *newer, *next_in_bucket;
} Block;

typedef struct {
    Block *oldest, *newest, **buckets;
    Block *idle; /* a list of removed blocks, for reuse */
    Int count, num_buckets; /* of the hash table */
    Int size;
} BlockStore;

typedef struct {
    Int count, offsets, *due;
} Sums;
typedef struct {
    Int clock, request_id;
} BatchEvent;

typedef struct {
    Queue sequences;
    Int clock, reread_tokens;
    Sums all, *below_knot;
    BlockStore readers;
    VECTOR(BatchEvent) events; /* a heap */
} DecodeBatch;

/* The sum of the forecasts that have one end. What grows with the clock is as wide as a time. */
typedef struct {
    Int end, count, bytes_per_step;
    Time bytes_at_clock_0;
} ForecastSum;

typedef struct {
    VECTOR(ForecastSum) by_end;
    Int first; /* the sums before this one are empty */
    Int count, bytes_per_step;
    Time growth_bytes;
    Sequence *refused;
} Projection;

/* One replica's offload tier, which its virtual engines share. */
typedef struct {
    BlockStore store;
    Link out, in, memory;
} TierCache;

/* A `Replica`, with its `Scheduler`, its `KVCacheManager` and its `KVConnector`. */
struct Replica {
    Pool *pool;
    Int number, index; /* in the deployment, and in its pool */

    Int free_bytes, free_slots, admissions;
    BlockStore evictable, ref_counts;

    Queue arriving, waiting, prefilling, finished;
    DecodeBatch decoding;
    Projection projection;
    Int step, num_decodes, growth_bytes, blocked;
    Int num_chunks; /* the first so many of `prefilling` are in the batch */

    Link port, tier_port_in, tier_port_out;
    TierCache *tier; /* NULL if it has no prefix cache */
    Path reading, writing;
    Int num_fetching;
    Queue arrived;

    Time start_ps;
    Int steps, step_ps, increase_ps, timer;
    Time first_stage_end_ps; /* 0 unless the step had to keep its place in a pipeline */
    bool holds_up_others;
    StepRow log_row;
    VECTOR(StepRow) log;
};

/* ---- The deployment ---- */

typedef struct {
    const RouterSettings *settings;
    Int choices, turns, *loads;
    BlockStore *sent;
} Router;

struct Pool {
    Int replicas, stages;
    StepLookups costs;
    KVCacheSettings kv_cache;
    PrefixSettings prefixes;
    TierSettings tier;
    SchedulerSettings scheduler;
    RouterSettings router_settings, engine_router_settings;
    PortSettings port;

    bool hands_over;
    Replica *engines;
    Router router, *engine_routers;
    /* Room to work in: a value for each data-parallel rank, and one for each choice of a router. */
    Int *budgets, *rank_tokens, *rank_attention_ps, *candidates;
};

typedef struct Allocation {
    struct Allocation *previous, *next;
} Allocation;

typedef enum { RAN, OUT_OF_MEMORY, BEYOND_LOOKUPS, PYTHON_RAISED } Outcome;

struct Sim {
    Requests requests;
    RequestMetrics metrics;
    Pool pools[2]; /* the one that decodes, and then any that only prefills */
    Int num_pools, num_engines, leap, record;

    Time now;
    double now_ps; /* the same, as it is recorded */
    VECTOR(Timer) timers; /* a heap */
    Int num_timers;
    Int timer; /* the rank of the one whose callback is running */
    bool is_stopping, has_stopped;

    Int unsent, num_sent, num_finished, num_watches;
    Int *next_turns;
    Sequence **decoding; /* by request id, or NULL */
    Int sharings; /* how often links have been shared out anew */
    VECTOR(Path *) idle_paths;
    VECTOR(Sequence *) idle_sequences; /* for reuse, which is quicker than `malloc` */

    Int preemptions, hit_tokens, tier_hit_tokens;
    VECTOR(Stall) stalls;
    VECTOR(TransferRow) transfers;

    Allocation allocations; /* the head of a ring of all the run's memory */
    jmp_buf exit;
    Outcome outcome;
    void *watch, *thread; /* Python's; only module.c knows them */
};

/* Calls from a file to a later one. */
static void end_transfer(Sim *, void *);
static void hand_over(Sim *, Replica *, Sequence *);
static void finish(Sim *, Replica *, Sequence *);
static bool call_watch(Sim *);
static void check_signals(Sim *);

static inline Int min(Int a, Int b) { return a < b ? a : b; }
static inline Int max(Int a, Int b) { return a > b ? a : b; }
static inline Time later(Time a, Time b) { return a > b ? a : b; }
/* These three are for a positive divisor, and round as Python does. */
static inline Int floor_div(Int a, Int b) { return a / b - (a % b < 0); }
static inline Int ceil_div(Int a, Int b) { return a / b + (a % b > 0); }
static inline Int modulo(Int a, Int b) { return a % b + (a % b < 0 ? b : 0); }
/* Conversions through 64 bits are far quicker. */
static inline double to_double(Time t) { return t == (Int)t ? (double)(Int)t : (double)t; }
static inline Time to_time(double whole) { return fabs(whole) < 9e18 ? (Int)whole : (Time)whole; }
