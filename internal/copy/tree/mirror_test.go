package tree_test

import (
	"fmt"
	"os"
	"os/exec"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox/treetest"
)

func TestMirrorCopiesJustWhatHasChanged(t *testing.T) {
	disk := sandbox.Disk(t, "ext4", 1<<30)
	from, to := disk+"/from", disk+"/to"
	shell := func(script string) string { return sandbox.Run(t, "sh", "-ec", `cd "$0"; `+script, disk) }
	shell(`mkdir from to; cd from; mkdir tree a b; echo 1 >a/f; echo 2 >b/f; echo one >edited; echo >still; echo >linked; ln linked a/link; echo x >split; ln split b/split; echo old >mapped`)
	treetest.Grow(t, from+"/tree", 1, false)
	file, err := os.OpenFile(from+"/mapped", os.O_RDWR, 0)
	if err != nil {
		t.Fatal(err)
	}
	mapped, err := unix.Mmap(int(file.Fd()), 0, 3, unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _, _ = unix.Munmap(mapped), file.Close() }()
	mapped[0] = 'a'

	var m tree.Mirror
	update := func(fuzzy bool) {
		t.Helper()
		if err := m.Update(t.Context(), from, to, tree.Options{Fuzzy: fuzzy}); err != nil {
			t.Fatal(err)
		}
	}
	update(true)
	born := shell(`stat -c '%i %w' to/still`)
	mapped[1] = 'b'
	shell(`cd from; cp -p edited time; echo two >edited; touch -r time edited; mv a c; mv b a; mv c b; rm a/split; cp -p split a/split`)
	update(false)
	treetest.Of(t, from).Expect(t, to)

	// Rounds must survive a workload that never rests.
	done := make(chan struct{})
	go func() {
		defer close(done)
		for i := range 3000 {
			name, other := fmt.Sprint(from, "/", i%7), fmt.Sprint(from, "/", i%11)
			_ = []func() error{
				func() error { return os.WriteFile(name, make([]byte, i*37%100000), 0o644) },
				func() error { return os.Link(name, other) },
				func() error { return os.MkdirAll(name+"/inner", 0o755) },
				func() error { return os.Rename(name, other) },
				func() error { return os.RemoveAll(name) },
			}[i%5]()
		}
	}()
	for isBusy := true; isBusy; update(true) {
		select {
		case <-done:
			isBusy = false
		default:
		}
	}
	update(false)
	treetest.Of(t, from).Expect(t, to)
	if now := shell(`stat -c '%i %w' to/still`); now != born {
		t.Fatalf("an unchanged file was copied again: %s, then %s", born, now)
	}
}

func TestMirrorKeepsTheFlagsOfChattr(t *testing.T) {
	for _, filesystem := range []string{"ext4", "xfs"} {
		t.Run(filesystem, func(t *testing.T) {
			from, to := sandbox.Disk(t, "ext4", 1<<30)+"/from", sandbox.Disk(t, filesystem, 1<<30)+"/to"
			shell := func(script string) string { return sandbox.Run(t, "sh", "-ec", `cd "$0"; `+script, from) }
			sandbox.Run(t, "mkdir", from, to)
			if err := exec.Command("chattr", "+a", from).Run(); err != nil {
				sandbox.Skip(t, "this process may not set the flags of chattr")
			}
			var m tree.Mirror
			for _, script := range []string{
				`mkdir dir; echo 1 >dir/fixed; ln dir/fixed link; echo 1 >log; echo >plain; chattr +i dir/fixed dir; chattr +ad log`,
				`echo 2 >>log; chattr -a .; chattr -i dir/fixed dir; rm link; echo >dir/new; chattr +i plain`,
			} {
				shell(script)
				if err := m.Update(t.Context(), from, to, tree.Options{}); err != nil {
					t.Fatal(err)
				}
				treetest.Of(t, from).Expect(t, to)
				const list = `cd "$0"; find . | sort | xargs lsattr -d | while read -r flags name; do echo "$name $(echo "$flags" | tr -cd iad)"; done`
				if want, got := sandbox.Run(t, "sh", "-ec", list, from), sandbox.Run(t, "sh", "-ec", list, to); got != want {
					t.Errorf("the flags are\n%s\nand not\n%s", got, want)
				}
			}
		})
	}
}
