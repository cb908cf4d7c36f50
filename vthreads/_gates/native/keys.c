/* Protection keys, which runtimes such as V8 put on their memory.

   Only the thread that allocates a key may use it, and the threads that it then starts. A shadow is
   not started by its thread's starter, so it would crash on that memory. So the rights that a key
   is first seen to have are given to each shadow as it is bound, and to each caller's home. */
#include "gates.h"

static bool is_supported;
static KeyRights first_seen = NO_KEY_RIGHTS;

void probe_keys(void) {
    is_supported = has_protection_keys();
    note_keys();
}

/* After a call into a library, on any thread. */
void note_keys(void) {
    if (is_supported)
        first_seen = add_key_rights(first_seen, get_key_rights());
}

void grant_keys(void) {
    if (!is_supported)
        return;
    KeyRights own = get_key_rights(), wanted = add_key_rights(own, first_seen);
    if (wanted != own)
        set_key_rights(wanted);
}
