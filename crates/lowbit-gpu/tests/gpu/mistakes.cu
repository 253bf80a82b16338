// One planted mistake for each value of the first input word.

struct Mistakes {
  static constexpr int THREADS = 128;
  struct Shared {
    alignas(16) u32 words[THREADS * 4];
  };

  static DEV void run(const Words& args, Shared& shared) {
    const u32 *x = (const u32*)args.x, i = thread_index();
    u32* y = (u32*)args.y;
    switch (x[0]) {
      case 1:  // reads past the input
        y[i] = x[i + args.len * 3 + 1];
        break;
      case 2:  // writes before the output
        y[(int)i - 1] = 0;
        break;
      case 3:  // writes past shared memory
        shared.words[4 * i + 4] = 0;
        break;
      case 4:  // reads another wave's word with no barrier
        shared.words[i] = i;
        y[i] = shared.words[i ^ 64];
        break;
      case 5:  // overwrites a word that another wave may still want
        shared.words[i] = i;
        sync_block();
        y[i] = shared.words[i ^ 64];
        shared.words[i] = 0;
        break;
      case 6:  // reads another lane's word with no sync_wave
        shared.words[i] = i;
        y[i] = shuffle(i, 0);
        y[i] = shared.words[i ^ 1];
        break;
      case 7:  // shuffles in half of a wave
        if (i % 2) y[i] = shuffle(i, 1);
        break;
      case 8:  // waits at a barrier for lanes that wait for it
        i % 2 ? sync_block() : sync_wave();
        break;
      case 9:  // loads a vector from an odd word
        *(Vec<u32, 4>*)y = *(const Vec<u32, 4>*)(x + 1);
        break;
      case 10:  // waits for a word that nothing sets
        while (*(const volatile u32*)x == 10);
        break;
      case 11:  // follows a null pointer
        y[i] = *(const u32*)(u64)x[1];
        break;
      case 12:  // divides by zero
        y[i] = i / x[1];
        break;
      case 13:  // reads shared memory that nothing wrote, and leaves half of the output unwritten
        if (i % 2) y[i] = shared.words[i];
        break;
      case 14:  // lets the last thread to run decide the result
        y[block_index()] = i;
        break;
      case 15:  // copies a vector from an odd word
        y[i] = Vec<u32, 2>(*(const Vec<u32, 2>*)(x + 1))[0];
        break;
      case 16:  // stores a vector at an odd word
        *(Vec<u32, 2>*)(y + 1) = {i, i};
        break;
      case 17:  // reads a copy before awaiting it
        copy_async(shared.words + 4 * i, x + 4 * i);
        commit_copies();
        await_copies<1>();
        sync_block();
        y[i] = shared.words[4 * i];
    }
  }
};
