/* Sites: the function behind each gate, and putting a gate in a pointer.

   All pointers to one function of a library get the same gate, so that they still compare as equal.
   One of CPython's, through which several libraries are entered, has a gate for each kind of loan.
   A gate is never taken out for good. */
#include "gates.h"

#include <linux/futex.h>
#include <sys/mman.h>

enum { INDEX_BITS = 17 };

typedef struct {
    uintptr_t start, end;
    Loan loan;
    int needs_opening; /* its function looks for itself, so only a gate that opens will do */
} Code;

static Site sites[GATE_COUNT];
static uint16_t site_numbers[1 << INDEX_BITS]; /* a hash table of indexes in `sites`, plus one */
int site_count;
static Code *code; /* in order of address */
static size_t code_count;

/* add_code(start, end, loan, needs_opening): from now on, gate pointers into this range. */
PyObject *add_code(PyObject *Py_UNUSED(module), PyObject *args) {
    Code new;
    if (!PyArg_ParseTuple(args, "kkIp", &new.start, &new.end, &new.loan, &new.needs_opening))
        return NULL;
    Code *longer = realloc(code, (code_count + 1) * sizeof *code);
    if (!longer)
        return PyErr_NoMemory();
    size_t at = code_count++;
    for (code = longer; at && code[at - 1].start > new.start; at--)
        code[at] = code[at - 1];
    code[at] = new;
    Py_RETURN_NONE;
}

static int compare_with_range(const void *address, const void *range) {
    const Code *each = range;
    return (uintptr_t)address < each->start ? -1 : (uintptr_t)address >= each->end;
}

static Code code_at(const void *function) {
    Code *found = code && function
                      ? bsearch(function, code, code_count, sizeof *code, compare_with_range)
                      : NULL;
    return found ? *found : (Code){0};
}

Loan loan_at(const void *function) {
    return code_at(function).loan;
}

void *behind_gate(void *pointer) {
    size_t index = ((uintptr_t)pointer - (uintptr_t)gates) / GATE_SIZE;
    return index < GATE_COUNT ? (void *)sites[index].entry : pointer;
}

/* It may be among the constants of a library. Adding 0 through a futex tells without a fault. */
void store_pointer(void **where, void *value, bool stays_writable) {
    static void *writable_page;
    size_t page_size = getpagesize();
    void *page = (void *)((uintptr_t)where / page_size * page_size);
    int unused = 0;
    bool constant =
        page != writable_page && syscall(SYS_futex, &unused, FUTEX_WAKE_OP_PRIVATE, 0, 0, where,
                                         FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_LT, 0)) < 0;
    writable_page = constant ? NULL : page;
    if (constant && mprotect(page, page_size, PROT_READ | PROT_WRITE))
        return;
    __atomic_store_n(where, value, __ATOMIC_RELEASE);
    if (constant && !stays_writable)
        mprotect(page, page_size, PROT_READ);
}

/* `loan`, if any, overrides that of the library which the pointer leads into. */
void gate_pointer(void *pointer, Signature signature, size_t slot, Loan loan) {
    void **where = pointer;
    if (!where || !*where || behind_gate(*where) != *where)
        return;
    Code target = code_at(*where);
    if (!(loan = loan ? loan : target.loan) || (target.needs_opening && !slot))
        return;
    Site wanted = {(Entry)*where, signature, loan, slot};
    size_t at = scatter((uintptr_t)*where, INDEX_BITS);
    for (; site_numbers[at]; at = (at + 1) % Py_ARRAY_LENGTH(site_numbers)) {
        const Site *site = &sites[site_numbers[at] - 1];
        if (site->entry == wanted.entry && site->signature == signature && site->slot == slot &&
            site->loan == loan)
            break;
    }
    if (!site_numbers[at]) {
        if (site_count == GATE_COUNT)
            return;
        sites[site_count] = wanted;
        site_numbers[at] = ++site_count;
    }
    store_pointer(where, gates + (site_numbers[at] - 1) * GATE_SIZE, slot != 0);
}

void *enter_gate(void *first, void *second, void *third, void *fourth, void *fifth, int index) {
    PyThreadState *state = PyThreadState_GetUnchecked();
    if (!state || state->interp != interpreter) {
        /* This thread lacks our GIL, so only the pointer that led here orders it after the site. */
        atomic_thread_fence(memory_order_acquire);
        return sites[index].entry(first, second, third, fourth, fifth);
    }
    void *arguments[] = {first, second, third, fourth, fifth};
    if (sites[index].signature >= MAKES_FIRST)
        return call_maker(&sites[index], arguments);
    return call_through(state, &sites[index], arguments);
}
