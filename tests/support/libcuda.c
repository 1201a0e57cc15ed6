/* A libcuda.so.1 that finds its entry points in fake_driver.py. cuda-bindings and the launcher
 * ask for every other function through this one. */
void *(*find_entry_point)(const char *symbol);

int cuGetProcAddress_v2(const char *symbol, void **function, int version, unsigned long flags,
                        int *missing) {
  (void)version, (void)flags;
  *function = find_entry_point(symbol);
  if (missing) *missing = !*function;
  return 0;
}
