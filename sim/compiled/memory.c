/* Memory, and the containers that Python has built in: lists, heaps and queues.
 *
 * All of a run's memory is linked in a ring. So a run can end anywhere, by `fail`, and leak
 * nothing.
 */

static _Noreturn void fail(Sim *sim, Outcome outcome) {
    sim->outcome = outcome;
    longjmp(sim->exit, 1);
}

/* As `realloc`. */
static void *resize(Sim *sim, void *memory, size_t size_bytes) {
    Allocation *block =
        realloc(memory ? (Allocation *)memory - 1 : NULL, sizeof *block + size_bytes);
    if (!block) fail(sim, OUT_OF_MEMORY);
    if (!memory) *block = (Allocation){&sim->allocations, sim->allocations.next};
    block->previous->next = block->next->previous = block;
    return block + 1;
}

static void discard(void *memory) {
    if (!memory) return;
    Allocation *block = (Allocation *)memory - 1;
    block->previous->next = block->next;
    block->next->previous = block->previous;
    free(block);
}

static void discard_all(Sim *sim) {
    while (sim->allocations.next != &sim->allocations) discard(sim->allocations.next + 1);
}

static inline void *zeroed(Sim *sim, size_t size_bytes) {
    return memset(resize(sim, NULL, size_bytes), 0, size_bytes);
}

#define NEW(sim, Item, count) ((Item *)zeroed(sim, sizeof(Item) * (size_t)(count)))

/* Makes a vector one longer, and leaves the new item unset. */
#define GROW(sim, vector)                                                                \
    do {                                                                                 \
        if ((vector).count == (vector).capacity) {                                       \
            (vector).capacity = 2 * (vector).capacity + 8;                               \
            (vector).items =                                                             \
                resize(sim, (vector).items, (vector).capacity * sizeof *(vector).items); \
        }                                                                                \
        (vector).count++;                                                                \
    } while (0)

#define APPEND(sim, vector, item)                    \
    do {                                             \
        GROW(sim, vector);                           \
        (vector).items[(vector).count - 1] = (item); \
    } while (0)

#define INSERT(sim, vector, place, item)                                  \
    do {                                                                  \
        GROW(sim, vector);                                                \
        memmove((vector).items + (place) + 1, (vector).items + (place),   \
                ((vector).count - 1 - (place)) * sizeof *(vector).items); \
        (vector).items[place] = (item);                                   \
    } while (0)

#define REMOVE(vector, place)                                       \
    memmove((vector).items + (place), (vector).items + (place) + 1, \
            (--(vector).count - (place)) * sizeof *(vector).items)

/* A binary heap in a vector, with its least item first. */
#define HEAP_PUSH(sim, heap, item, is_before)                                                \
    do {                                                                                     \
        GROW(sim, heap);                                                                     \
        Int hole = (heap).count - 1;                                                         \
        for (; hole && is_before(item, (heap).items[(hole - 1) / 2]); hole = (hole - 1) / 2) \
            (heap).items[hole] = (heap).items[(hole - 1) / 2];                               \
        (heap).items[hole] = (item);                                                         \
    } while (0)

#define HEAP_DROP_FIRST(heap, is_before)                                                     \
    do {                                                                                     \
        Int hole = 0, last = --(heap).count;                                                 \
        for (Int child = 1; child < last; hole = child, child = 2 * hole + 1) {              \
            child += is_before((heap).items[child + 1], (heap).items[child]);                \
            if (child == last || !is_before((heap).items[child], (heap).items[last])) break; \
            (heap).items[hole] = (heap).items[child];                                        \
        }                                                                                    \
        (heap).items[hole] = (heap).items[last];                                             \
    } while (0)

/* Puts a sequence in a queue after `previous`, or first if that is NULL. */
static inline void queue_insert(Queue *queue, Sequence *previous, Sequence *sequence) {
    Sequence *next = previous ? previous->next : queue->first;
    sequence->queue = queue;
    sequence->previous = previous;
    sequence->next = next;
    *(previous ? &previous->next : &queue->first) = sequence;
    *(next ? &next->previous : &queue->last) = sequence;
    queue->count++;
}

static inline void queue_append(Queue *queue, Sequence *sequence) {
    queue_insert(queue, queue->last, sequence);
}

/* Takes a sequence out of the queue that it is in, and returns it. */
static inline Sequence *dequeue(Sequence *sequence) {
    Queue *queue = sequence->queue;
    *(sequence->previous ? &sequence->previous->next : &queue->first) = sequence->next;
    *(sequence->next ? &sequence->next->previous : &queue->last) = sequence->previous;
    queue->count--;
    sequence->queue = NULL;
    return sequence;
}

#define FOR_EACH(sequence, queue) \
    for (Sequence *sequence = (queue).first; sequence; sequence = sequence->next)

/* Room for a sequence, with nothing set. */
static inline Sequence *unset_sequence(Sim *sim) {
    if (sim->idle_sequences.count) return sim->idle_sequences.items[--sim->idle_sequences.count];
    return resize(sim, NULL, sizeof(Sequence));
}

static inline void discard_sequence(Sim *sim, Sequence *sequence) {
    APPEND(sim, sim->idle_sequences, sequence);
}
