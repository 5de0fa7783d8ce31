package tree_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox/treetest"
)

func expectGone(t *testing.T, path string) {
	t.Helper()
	if _, err := os.Lstat(path); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("%s is still there: %v", path, err)
	}
}

func TestRemoveTakesFilesLinksAndWhatIsAbsent(t *testing.T) {
	base := sandbox.Dir(t)
	shell(t, base, "mkdir kept dir; touch kept/f file; ln -s kept link; ln -s kept slashed; ln -s ../kept dir/link")
	want := treetest.Of(t, base+"/kept")
	if err := tree.Clear(t.Context(), base+"/link/"); err == nil {
		t.Error("Clear accepted a link")
	}
	for _, name := range []string{"file", "link", "slashed/", "dir", "absent", "absent/deeper"} {
		must(t, tree.Remove(t.Context(), base+"/"+name))
		expectGone(t, base+"/"+strings.TrimSuffix(name, "/"))
	}
	for _, path := range []string{"", base + "/kept/.", base + "/kept/.."} {
		if err := tree.Remove(t.Context(), path); err == nil {
			t.Errorf("Remove accepted %q", path)
		}
	}
	want.Expect(t, base+"/kept")
}

func TestRemoveStopsAtAMountOfTheSameFilesystem(t *testing.T) {
	sandbox.NeedMounts(t)
	for source, point := range map[string]string{"/kept": "/v/a/dir", "/kept/f": "/v/a/file", "/kept/.": "/v"} {
		base := sandbox.Dir(t)
		shell(t, base, "mkdir -p kept v/a/dir; touch v/a/file; echo data >kept/f")
		must(t, unix.Mount(base+source, base+point, "", unix.MS_BIND, ""))
		want := treetest.Of(t, base+"/kept")
		err := tree.Remove(t.Context(), base+"/v")
		if err == nil || !strings.Contains(err.Error(), base+point+`": something is mounted`) {
			t.Errorf("got %v", err)
		}
		want.Expect(t, base+"/kept")
	}
}

func TestRemoveFollowsNoSwappedLink(t *testing.T) {
	base := sandbox.Dir(t)
	shell(t, base, "mkdir kept; touch kept/f")
	want := treetest.Of(t, base+"/kept")
	for i := range 200 {
		v := fmt.Sprint(base, "/", i)
		must(t, os.MkdirAll(v+"/dir/f", 0o700), os.Symlink(base+"/kept", v+"/link"))
		stop := swapping(v+"/dir", v+"/link")
		_ = tree.Remove(t.Context(), v) // It may lose the race, but only inside.
		stop()
		must(t, tree.Remove(t.Context(), v))
	}
	want.Expect(t, base+"/kept")
}

func TestEndlessNestingIsRemovedButNotCopied(t *testing.T) {
	base := tmpfs(t, "")
	dir, err := unix.Open(base, unix.O_RDONLY, 0)
	must(t, err)
	for range 30_000 {
		must(t, unix.Mkdirat(dir, "d", 0o700), unix.Symlinkat("x", dir, "link"))
		next, err := unix.Openat(dir, "d", unix.O_RDONLY, 0)
		must(t, err, unix.Close(dir))
		dir = next
	}
	must(t, unix.Close(dir))
	if err := tree.Copy(t.Context(), base, tmpfs(t, ""), tree.Options{}); err == nil || len(err.Error()) > 1000 {
		t.Errorf("got %.2000v", err)
	}

	var limit unix.Rlimit
	must(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit), unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 100, Max: limit.Max}))
	err = tree.Remove(t.Context(), base+"/d")
	must(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit), err)
	expectGone(t, base+"/d")
}

func TestRemoveOpensLockedDirectoriesWithoutPrivilege(t *testing.T) {
	base := sandbox.Dir(t)
	shell(t, base, "mkdir -p v/a/b/c; touch v/a/b/c/f; chmod 500 v/a/b/c; chmod 400 v/a/b; chmod 0 v/a v")
	done := make(chan error)
	go func() {
		runtime.LockOSThread() // The thread ends with the goroutine, and takes its lack of capabilities along.
		var none [2]unix.CapUserData
		err := unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &none[0])
		done <- errors.Join(err, tree.Remove(t.Context(), base+"/v"))
	}()
	must(t, <-done)
	expectGone(t, base+"/v")
}

func TestRemoveLiftsFlagsAndTakesSubvolumes(t *testing.T) {
	sandbox.NeedTools(t, "chattr", "btrfs")
	disk := sandbox.Disk(t, "btrfs", 200<<20)
	shell(t, disk, `mkdir -p v/d; touch v/d/f v/log; chattr +i v/d/f v/d; chattr +a v/log
		btrfs subvolume create v/sub; echo data >v/sub/f; btrfs subvolume snapshot -r v/sub v/frozen; chattr +i v`)
	to := sandbox.Dir(t)
	must(t, tree.Copy(t.Context(), disk+"/v", to, tree.Options{}))
	if got := shell(t, to, "cat sub/f frozen/f"); got != "data\ndata" {
		t.Errorf("the subvolumes were copied as %q", got)
	}
	must(t, tree.Remove(t.Context(), disk+"/v"))
	expectGone(t, disk+"/v")
}

func TestMeasureAgreesWithDu(t *testing.T) {
	dir := sandbox.Dir(t)
	treetest.Grow(t, dir, 3, false)
	want := shell(t, dir, "sync -f .; du -sB1 | cut -f1; du -s --inodes | cut -f1")
	usage, err := tree.Measure(t.Context(), dir)
	if got := fmt.Sprint(usage.Bytes, "\n", usage.Inodes); err != nil || got != want {
		t.Errorf("got %q, %v; want %q", got, err, want)
	}
}

func TestMeasurePassesOverMountsAndChanges(t *testing.T) {
	dir := tmpfs(t, "")
	shell(t, dir, "mkdir m; mount -t tmpfs tmpfs m; head -c 1M /dev/zero >m/f")
	ctx, stop := context.WithCancel(t.Context())
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		for ctx.Err() == nil {
			_, _ = os.MkdirAll(dir+"/a/b/c", 0o700), os.RemoveAll(dir+"/a")
		}
	}()
	for range 2000 {
		if usage, err := tree.Measure(t.Context(), dir); err != nil || usage.Bytes >= 1<<20 {
			t.Errorf("got %+v, %v", usage, err)
			break
		}
	}
	stop()
	<-stopped
}

func TestACancelledContextStopsEverything(t *testing.T) {
	dir := sandbox.Dir(t)
	shell(t, dir, "touch f")
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, measured := tree.Measure(ctx, dir)
	for i, err := range []error{
		measured, tree.Remove(ctx, dir), tree.Clear(ctx, dir), tree.Pack(ctx, dir, io.Discard, tree.Options{Fuzzy: true}),
		tree.Unpack(ctx, strings.NewReader(""), dir, tree.Options{}),
	} {
		if !errors.Is(err, context.Canceled) {
			t.Errorf("call %d: got %v", i, err)
		}
	}
}
