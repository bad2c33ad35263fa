/* `BlockStore` of `engine/eviction.py`: a hash table of blocks, linked in their order of use.
 *
 * It also stands in for the dictionaries that count a block's users, with the count as its size.
 */

#define SPENT -1 /* the id of a block that takes room, but is not in the hash table */

static inline Block **bucket_of(const BlockStore *store, Int id) {
    uint64_t hash = (uint64_t)id * 0x9E3779B97F4A7C15u >> 32; /* Fibonacci hashing */
    return &store->buckets[hash & (uint64_t)(store->num_buckets - 1)];
}

static inline Block *find_block(const BlockStore *store, Int id) {
    Block *block = store->count ? *bucket_of(store, id) : NULL;
    while (block && block->id != id) block = block->next_in_bucket;
    return block;
}

static inline void hash_block(BlockStore *store, Block *block) {
    Block **bucket = bucket_of(store, block->id);
    block->next_in_bucket = *bucket;
    *bucket = block;
}

/* These two take a block out of the order of use, and put it at the end. */
static inline void unlink_block(BlockStore *store, const Block *block) {
    *(block->older ? &block->older->newer : &store->oldest) = block->newer;
    *(block->newer ? &block->newer->older : &store->newest) = block->older;
    store->size -= block->size;
}

static inline void link_block(BlockStore *store, Block *block, Int size) {
    block->size = size;
    block->older = store->newest;
    block->newer = NULL;
    *(store->newest ? &store->newest->newer : &store->oldest) = block;
    store->newest = block;
    store->size += size;
}

static Int remove_block(BlockStore *store, Block *block) {
    if (block->id != SPENT) {
        Block **link = bucket_of(store, block->id);
        while (*link != block) link = &(*link)->next_in_bucket;
        *link = block->next_in_bucket;
        store->count--;
    }
    unlink_block(store, block);
    block->next_in_bucket = store->idle;
    store->idle = block;
    return block->size;
}

/* Removes a block, and returns how much of it was still there. */
static inline Int take_block(BlockStore *store, Int id) {
    Block *block = find_block(store, id);
    return block ? remove_block(store, block) : 0;
}

static Block *append_block(Sim *sim, BlockStore *store, Int id, Int size) {
    Block *block = store->idle;
    if (block)
        store->idle = block->next_in_bucket;
    else
        block = resize(sim, NULL, sizeof *block);
    block->id = id;
    link_block(store, block, size);
    return block;
}

/* Adds a block, or marks it as just used. */
static void put_block(Sim *sim, BlockStore *store, Int id, Int size) {
    Block *block = find_block(store, id);
    if (block) {
        unlink_block(store, block);
        link_block(store, block, size);
        return;
    }
    if (2 * store->count >= store->num_buckets) {
        discard(store->buckets);
        store->num_buckets = max(4 * store->num_buckets, 16);
        store->buckets = NEW(sim, Block *, store->num_buckets);
        for (Block *each = store->oldest; each; each = each->newer)
            if (each->id != SPENT) hash_block(store, each);
    }
    hash_block(store, append_block(sim, store, id, size));
    store->count++;
}

/* Adds a block that nobody will ask for. Divisible ones in a row are evicted as one would be. */
static void put_spent_block(Sim *sim, BlockStore *store, Int size, bool is_divisible) {
    if (is_divisible && store->newest && store->newest->id == SPENT) {
        store->newest->size += size;
        store->size += size;
    } else {
        append_block(sim, store, SPENT, size);
    }
}

/* Evicts blocks until the rest fit in `room`. A divisible block may lose only its end. */
static inline void evict_to(BlockStore *store, Int room, bool is_divisible) {
    while (store->size > room && store->oldest) {
        Int excess = store->size - room;
        if (is_divisible && excess < store->oldest->size) {
            store->oldest->size -= excess;
            store->size -= excess;
        } else {
            remove_block(store, store->oldest);
        }
    }
}

/* Adds one user to a block, or with -1 takes one away. Returns how many others it has. */
static Int count_user(Sim *sim, BlockStore *counts, Int id, Int change) {
    Block *block = find_block(counts, id);
    if (!block) {
        put_block(sim, counts, id, 1);
        return 0;
    }
    Int others = block->size - (change < 0);
    block->size += change;
    counts->size += change;
    if (!block->size) remove_block(counts, block);
    return others;
}
