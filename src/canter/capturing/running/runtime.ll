; What runs between the kernels: the walk over a plan's steps, the threads, and the checks before a replay.
; All data are arrays of 64-bit words, which runtime.py lays out.
;
; A step is: kernel, links, parts, and whether threads share it.
; The pool is, a cache line apart: the ticket (a job's number * 256 + its chunks), the chunks done, the job
; (step, table, failure), the floating-point mode, a bed (flag, lock) for each thread, and a claim on each chunk.

declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)
declare i32 @yield_thread()
declare i32 @fegetenv(ptr)
declare i32 @fesetenv(ptr)
declare i64 @llvm.smin.i64(i64, i64)

define internal ptr @line(ptr %pool, i64 %first, i64 %n) {
  %line = add i64 %first, %n
  %place = getelementptr [8 x i64], ptr %pool, i64 %line
  ret ptr %place
}

define internal i64 @word(ptr %array, i64 %n) {
  %place = getelementptr i64, ptr %array, i64 %n
  %value = load i64, ptr %place
  ret i64 %value
}

define internal ptr @pointer(ptr %array, i64 %n) {
  %value = call i64 @word(ptr %array, i64 %n)
  %pointer = inttoptr i64 %value to ptr
  ret ptr %pointer
}

define internal i64 @share(ptr %step, ptr %table, i64 %chunk, i64 %chunks) {
  %kernel = call ptr @pointer(ptr %step, i64 0)
  %links = call ptr @pointer(ptr %step, i64 1)
  %parts = call i64 @word(ptr %step, i64 2)
  %from = mul i64 %parts, %chunk
  %to = add i64 %from, %parts
  %begin = udiv i64 %from, %chunks
  %end = udiv i64 %to, %chunks
  %failure = call i64 %kernel(ptr %table, ptr %links, i64 %begin, i64 %end)
  ret i64 %failure
}

define internal void @wake(ptr %pool, i64 %thread) {
  %bed = call ptr @line(ptr %pool, i64 8, i64 %thread)
  %seen = load atomic i64, ptr %bed seq_cst, align 8
  %may_sleep = icmp ne i64 %seen, 0
  br i1 %may_sleep, label %try, label %out
try:
  %flag = atomicrmw xchg ptr %bed, i64 0 seq_cst
  %sleeps = icmp ne i64 %flag, 0
  br i1 %sleeps, label %release, label %out
release:
  %lock = call ptr @pointer(ptr %bed, i64 1)
  call void @PyThread_release_lock(ptr %lock)
  br label %out
out:
  ret void
}

; Returns when the word may have changed. It looks for some tens of microseconds, and then sleeps. A helper
; offers its core between two looks. The caller does not, since it would wait a whole time slice to get it back.
define internal void @await(ptr %pool, i64 %thread, ptr %word, i64 %old) {
start:
  %is_helper = icmp ne i64 %thread, 0
  %looks = select i1 %is_helper, i64 200, i64 100000
  br label %look
look:
  %count = phi i64 [0, %start], [%next, %again]
  %value = load atomic i64, ptr %word seq_cst, align 8
  %is_old = icmp eq i64 %value, %old
  br i1 %is_old, label %wait, label %out
wait:
  br i1 %is_helper, label %offer, label %again
offer:
  call i32 @yield_thread()
  br label %again
again:
  %next = add i64 %count, 1
  %is_patient = icmp slt i64 %next, %looks
  br i1 %is_patient, label %look, label %lie_down
lie_down:
  %bed = call ptr @line(ptr %pool, i64 8, i64 %thread)
  store atomic i64 1, ptr %bed seq_cst, align 8
  %last = load atomic i64, ptr %word seq_cst, align 8
  %is_still_old = icmp eq i64 %last, %old
  br i1 %is_still_old, label %sleep, label %get_up
get_up:
  %flag = atomicrmw xchg ptr %bed, i64 0 seq_cst
  %was_woken = icmp eq i64 %flag, 0
  br i1 %was_woken, label %sleep, label %out  ; The lock was released for us, and must be taken again.
sleep:
  %lock = call ptr @pointer(ptr %bed, i64 1)
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %out
out:
  ret void
}

; Does each chunk that nobody has claimed, starting with this thread's own. So a late helper delays nothing.
define internal void @help(ptr %pool, i64 %thread, i64 %ticket) {
start:
  %chunks = and i64 %ticket, 255
  %own = mul i64 %thread, 2
  %done = call ptr @line(ptr %pool, i64 1, i64 0)
  %job = call ptr @line(ptr %pool, i64 2, i64 0)
  br label %try
try:
  %count = phi i64 [0, %start], [%next, %again]
  %turn = add i64 %own, %count
  %chunk = urem i64 %turn, %chunks
  %claim = call ptr @line(ptr %pool, i64 72, i64 %chunk)
  %before = atomicrmw max ptr %claim, i64 %ticket seq_cst
  %is_mine = icmp slt i64 %before, %ticket
  br i1 %is_mine, label %claimed, label %again
claimed:
  %is_helper = icmp ne i64 %thread, 0
  br i1 %is_helper, label %adopt, label %work
adopt:
  %mode = call ptr @line(ptr %pool, i64 3, i64 0)
  call i32 @fesetenv(ptr %mode)  ; Such as whether denormals are flushed.
  br label %work
work:
  %step = call ptr @pointer(ptr %job, i64 0)
  %table = call ptr @pointer(ptr %job, i64 1)
  %failure = call i64 @share(ptr %step, ptr %table, i64 %chunk, i64 %chunks)
  %failed = getelementptr i64, ptr %job, i64 2
  %has_failed = icmp ne i64 %failure, 0
  br i1 %has_failed, label %report, label %finish
report:
  atomicrmw max ptr %failed, i64 %failure seq_cst
  br label %finish
finish:
  atomicrmw add ptr %done, i64 1 seq_cst
  call void @wake(ptr %pool, i64 0)
  br label %again
again:
  %next = add i64 %count, 1
  %has_more = icmp slt i64 %next, %chunks
  br i1 %has_more, label %try, label %out
out:
  ret void
}

define void @serve(ptr %pool, i64 %thread) {
start:
  br label %look
look:
  %seen = phi i64 [0, %start], [%seen, %rest], [%ticket, %work]
  %ticket = load atomic i64, ptr %pool seq_cst, align 8
  %is_new = icmp ne i64 %ticket, %seen
  br i1 %is_new, label %work, label %rest
work:
  call void @help(ptr %pool, i64 %thread, i64 %ticket)
  br label %look
rest:
  call void @await(ptr %pool, i64 %thread, ptr %pool, i64 %seen)
  br label %look
}

define internal i64 @together(ptr %pool, i64 %threads, ptr %step, ptr %table) {
start:
  %done = call ptr @line(ptr %pool, i64 1, i64 0)
  %job = call ptr @line(ptr %pool, i64 2, i64 0)
  %job_table = getelementptr i64, ptr %job, i64 1
  %failed = getelementptr i64, ptr %job, i64 2
  store ptr %step, ptr %job
  store ptr %table, ptr %job_table
  store i64 0, ptr %failed
  store atomic i64 0, ptr %done monotonic, align 8
  %parts = call i64 @word(ptr %step, i64 2)
  %wanted = mul i64 %threads, 2
  %chunks = call i64 @llvm.smin.i64(i64 %parts, i64 %wanted)
  %last = load atomic i64, ptr %pool monotonic, align 8
  %filled = or i64 %last, 255
  %number = add i64 %filled, 1
  %ticket = add i64 %number, %chunks
  store atomic i64 %ticket, ptr %pool seq_cst, align 8
  br label %call
call:
  %helper = phi i64 [1, %start], [%next, %call]
  call void @wake(ptr %pool, i64 %helper)
  %next = add i64 %helper, 1
  %has_more = icmp slt i64 %next, %threads
  br i1 %has_more, label %call, label %work
work:
  call void @help(ptr %pool, i64 0, i64 %ticket)
  br label %count
count:
  %finished = load atomic i64, ptr %done seq_cst, align 8
  %is_done = icmp eq i64 %finished, %chunks
  br i1 %is_done, label %out, label %wait
wait:
  call void @await(ptr %pool, i64 0, ptr %done, i64 %finished)
  br label %count
out:
  %failure = load i64, ptr %failed
  ret i64 %failure
}

; Runs one step or more. Returns 0, or 256 * the step that failed + its check.
define i64 @run(ptr %steps, i64 %count, ptr %table, ptr %pool, i64 %threads) {
start:
  %has_helpers = icmp sgt i64 %threads, 1
  br i1 %has_helpers, label %prepare, label %ready
prepare:
  %mode = call ptr @line(ptr %pool, i64 3, i64 0)
  call i32 @fegetenv(ptr %mode)
  br label %ready
ready:
  br label %each
each:
  %index = phi i64 [0, %ready], [%next, %again]
  %step = getelementptr [4 x i64], ptr %steps, i64 %index
  %flag = call i64 @word(ptr %step, i64 3)
  %is_large = icmp ne i64 %flag, 0
  %is_shared = and i1 %is_large, %has_helpers
  br i1 %is_shared, label %shared, label %alone
shared:
  %of_all = call i64 @together(ptr %pool, i64 %threads, ptr %step, ptr %table)
  br label %check
alone:
  %of_one = call i64 @share(ptr %step, ptr %table, i64 0, i64 1)
  br label %check
check:
  %failure = phi i64 [%of_all, %shared], [%of_one, %alone]
  %has_failed = icmp ne i64 %failure, 0
  br i1 %has_failed, label %stop, label %again
again:
  %next = add i64 %index, 1
  %has_more = icmp slt i64 %next, %count
  br i1 %has_more, label %each, label %out
stop:
  %place = mul i64 %index, 256
  %code = add i64 %place, %failure
  ret i64 %code
out:
  ret i64 0
}

; Whether one of the first `fresh` buffers has no memory, or shares some with another while either is written.
; Each of the `count` entries is: the buffer's place in the table, its size, and whether it is written.
define i64 @clashes(ptr %entries, i64 %fresh, i64 %count, ptr %table) {
start:
  br label %outer
outer:
  %i = phi i64 [0, %start], [%i_next, %inner]
  %has_more = icmp slt i64 %i, %fresh
  br i1 %has_more, label %first, label %no
first:
  %a = getelementptr [3 x i64], ptr %entries, i64 %i
  %a_slot = call i64 @word(ptr %a, i64 0)
  %a_low = call i64 @word(ptr %table, i64 %a_slot)
  %a_size = call i64 @word(ptr %a, i64 1)
  %a_high = add i64 %a_low, %a_size
  %a_written = call i64 @word(ptr %a, i64 2)
  %i_next = add i64 %i, 1
  %is_null = icmp eq i64 %a_low, 0
  br i1 %is_null, label %yes, label %inner
inner:
  %j = phi i64 [%i_next, %first], [%j_next, %second]
  %has_others = icmp slt i64 %j, %count
  br i1 %has_others, label %second, label %outer
second:
  %b = getelementptr [3 x i64], ptr %entries, i64 %j
  %b_slot = call i64 @word(ptr %b, i64 0)
  %b_low = call i64 @word(ptr %table, i64 %b_slot)
  %b_size = call i64 @word(ptr %b, i64 1)
  %b_high = add i64 %b_low, %b_size
  %b_written = call i64 @word(ptr %b, i64 2)
  %j_next = add i64 %j, 1
  %starts_before = icmp ult i64 %a_low, %b_high
  %ends_after = icmp ult i64 %b_low, %a_high
  %overlaps = and i1 %starts_before, %ends_after
  %either = or i64 %a_written, %b_written
  %is_written = icmp ne i64 %either, 0
  %is_clash = and i1 %overlaps, %is_written
  br i1 %is_clash, label %yes, label %inner
yes:
  ret i64 1
no:
  ret i64 0
}

; Whether every look-up still gives its answer. Each is: a function of Python's C API, two arguments, the answer.
; Without a function, the word at the first argument is compared, and the second counts the look-ups that it vouches
; for: these are skipped while the word stays, and tried when it changes. If there are none, it must not change.
define i64 @unchanged(ptr %lookups, i64 %count) {
start:
  br label %test
test:
  %i = phi i64 [0, %start], [%next, %ask], [%past, %vouch], [%next, %renew]
  %has_more = icmp slt i64 %i, %count
  br i1 %has_more, label %look, label %yes
look:
  %lookup = getelementptr [4 x i64], ptr %lookups, i64 %i
  %function = call ptr @pointer(ptr %lookup, i64 0)
  %container = call ptr @pointer(ptr %lookup, i64 1)
  %key = call i64 @word(ptr %lookup, i64 2)
  %answer = getelementptr i64, ptr %lookup, i64 3
  %expected = load i64, ptr %answer
  %next = add i64 %i, 1
  %is_word = icmp eq ptr %function, null
  br i1 %is_word, label %vouch, label %ask
ask:
  %found = call i64 %function(ptr %container, i64 %key)
  %is_same = icmp eq i64 %found, %expected
  br i1 %is_same, label %test, label %no
vouch:
  %word = load i64, ptr %container
  %past = add i64 %next, %key
  %has_stayed = icmp eq i64 %word, %expected
  br i1 %has_stayed, label %test, label %changed
changed:
  %is_alone = icmp eq i64 %key, 0
  br i1 %is_alone, label %no, label %renew
renew:
  store i64 %word, ptr %answer  ; After a "no", the caller makes new look-ups.
  br label %test
yes:
  ret i64 1
no:
  ret i64 0
}
