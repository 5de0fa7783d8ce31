package tree_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/copy/tree"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox/treetest"
)

type transfer func(ctx context.Context, from, to string, options tree.Options) error

func stream(ctx context.Context, from, to string, options tree.Options) error {
	var archive bytes.Buffer
	if err := tree.Pack(ctx, from, &archive, options); err != nil {
		return err
	}
	return tree.Unpack(ctx, &archive, to, options)
}

// bothWays runs a test for Copy, and for Pack with Unpack.
func bothWays(t *testing.T, test func(t *testing.T, move transfer, from, to string)) {
	for name, move := range map[string]transfer{"copy": tree.Copy, "stream": stream} {
		t.Run(name, func(t *testing.T) { test(t, move, sandbox.Dir(t), sandbox.Dir(t)) })
	}
}

// hooked calls a function whenever the work looks at its context, to act in the middle of it.
type hooked struct {
	context.Context
	hook func()
}

func (c hooked) Err() error {
	c.hook()
	return c.Context.Err()
}

func TestRandomTreesArriveEqual(t *testing.T) {
	for seed := range uint64(6) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			bothWays(t, func(t *testing.T, move transfer, from, to string) {
				treetest.Grow(t, from, seed, false)
				must(t, unix.Setxattr(to, "system.posix_acl_default", treetest.ACL(byte(os.Geteuid())), 0))
				want := treetest.Of(t, from)
				must(t, move(t.Context(), from, to, tree.Options{}))
				want.Expect(t, to)
				want.Expect(t, from)
				must(t, tree.Remove(t.Context(), from), tree.Clear(t.Context(), to))
				if left, err := os.ReadDir(to); err != nil || len(left) > 0 {
					t.Errorf("Clear left %v, %v", left, err)
				}
			})
		})
	}
}

func TestTreesSurviveEveryFilesystem(t *testing.T) {
	from := sandbox.Dir(t)
	treetest.Grow(t, from, 7, false)
	want := treetest.Of(t, from)
	for _, filesystem := range []string{"ext4", "xfs", "btrfs"} {
		disk := sandbox.Disk(t, filesystem, 400<<20)
		must(t, tree.Copy(t.Context(), from, disk, tree.Options{}))
		want.Expect(t, disk)
		must(t, tree.Clear(t.Context(), disk), os.Mkdir(disk+"/a", 0o700), os.Mkdir(disk+"/b", 0o700))
		must(t, stream(t.Context(), from, disk+"/a", tree.Options{}), tree.Copy(t.Context(), disk+"/a", disk+"/b", tree.Options{}))
		want.Expect(t, disk+"/b")
		from = disk + "/b"
	}
}

func TestLostAndFoundOnBothSidesIsMerged(t *testing.T) {
	bothWays(t, func(t *testing.T, move transfer, from, to string) {
		shell(t, from, "mkdir lost+found; echo saved >lost+found/12")
		shell(t, to, "mkdir lost+found")
		must(t, move(t.Context(), from, to, tree.Options{}))
		treetest.Of(t, from+"/lost+found").Expect(t, to+"/lost+found")
	})
}

func TestATerabyteOfHolesCostsNothing(t *testing.T) {
	bothWays(t, func(t *testing.T, move transfer, from, to string) {
		shell(t, from, "truncate -s 512G big; echo middle >>big; truncate -s 1T big")
		must(t, move(t.Context(), from, to, tree.Options{Limit: 1 << 20}))
		if got := shell(t, to, "stat -c %s big; dd if=big bs=1 skip=512G count=6 status=none"); got != "1099511627776\nmiddle" {
			t.Errorf("got %q", got)
		}
		if got := allocated(t, to+"/big"); got > 1<<20 {
			t.Errorf("the copy takes up %d bytes", got)
		}
	})
}

func TestAccessTimesAreKeptOnBothSides(t *testing.T) {
	bothWays(t, func(t *testing.T, move transfer, from, to string) {
		shell(t, from, "mkdir d; echo x >d/f; touch -a -d @1000 d/f d")
		must(t, move(t.Context(), from, to, tree.Options{}))
		for _, dir := range []string{from, to} {
			if got := shell(t, dir, "stat -c %X d d/f"); got != "1000\n1000" {
				t.Errorf("access times in %s: %q", dir, got)
			}
		}
	})
}

func TestMountsArriveEmpty(t *testing.T) {
	sandbox.NeedMounts(t)
	bothWays(t, func(t *testing.T, move transfer, from, to string) {
		other := sandbox.Dir(t)
		shell(t, other, "echo secret >file")
		shell(t, from, "mkdir dir; touch file")
		must(t, unix.Mount(other, from+"/dir", "", unix.MS_BIND, ""), unix.Mount(other+"/file", from+"/file", "", unix.MS_BIND, ""))
		must(t, move(t.Context(), from, to, tree.Options{}))
		if got := shell(t, to, "find . -mindepth 1 -empty | sort"); got != "./dir\n./file" {
			t.Errorf("the empty entries are %q", got)
		}
	})
}

func TestTheLimitIsExact(t *testing.T) {
	bothWays(t, func(t *testing.T, move transfer, from, to string) {
		shell(t, from, "head -c 60000 /dev/urandom >a; head -c 40000 /dev/urandom >b; ln a c")
		must(t, move(t.Context(), from, to, tree.Options{Limit: 100_000}))
		if err := move(t.Context(), from, sandbox.Dir(t), tree.Options{Limit: 99_999}); !errors.Is(err, tree.ErrTooLarge) {
			t.Errorf("got %v", err)
		}
	})
}

func TestAFullDestinationIsAnError(t *testing.T) {
	bothWays(t, func(t *testing.T, move transfer, from, _ string) {
		shell(t, from, "head -c 2M /dev/urandom >a")
		if err := move(t.Context(), from, tmpfs(t, "size=1m"), tree.Options{Fuzzy: true}); !errors.Is(err, unix.ENOSPC) {
			t.Errorf("got %v", err)
		}
	})
}

func TestACopyIntoItselfIsRefused(t *testing.T) {
	from := sandbox.Dir(t)
	shell(t, from, "mkdir to")
	if err := tree.Copy(t.Context(), from, from+"/to", tree.Options{Fuzzy: true}); err == nil || !strings.Contains(err.Error(), "inside the source") {
		t.Errorf("got %v", err)
	}
}

func TestCancellingStopsWithinAFile(t *testing.T) {
	from, to := tmpfs(t, ""), sandbox.Dir(t)
	shell(t, from, "head -c 40M /dev/zero >big")
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	err := tree.Copy(hooked{ctx, func() {
		if info, err := os.Stat(to + "/big"); err == nil && info.Size() > 0 {
			cancel()
		}
	}}, from, to, tree.Options{})
	if !errors.Is(err, context.Canceled) || allocated(t, to+"/big") > 20<<20 {
		t.Errorf("got %v after %d bytes", err, allocated(t, to+"/big"))
	}
}

// afterCopyOf returns a context that acts once, when the file has been copied whole.
func afterCopyOf(t *testing.T, copied string, act func()) context.Context {
	once := sync.OnceFunc(act)
	return hooked{t.Context(), func() {
		if info, err := os.Stat(copied); err == nil && info.Size() > 0 {
			once()
		}
	}}
}

func TestAChangeAfterAFileWasCopiedFailsTheCopy(t *testing.T) {
	for script, named := range map[string]string{
		"printf X 1<>d/f; touch -d @1000 d/f": "d/f", "chmod 600 d/f": "d/f", "rm d/f": "d", "touch d/new": "d/new",
	} {
		for _, fuzzy := range []bool{false, true} {
			from, to := sandbox.Dir(t), sandbox.Dir(t)
			// The second extent makes the copy look at its context with the first one written.
			shell(t, from, "mkdir d; echo a >d/f; truncate -s 1M d/f; echo b >>d/f; touch -d @1000 d/f")
			err := tree.Copy(afterCopyOf(t, to+"/d/f", func() { shell(t, from, script) }), from, to, tree.Options{Fuzzy: fuzzy})
			if fuzzy {
				must(t, err)
			} else if !errors.Is(err, tree.ErrChanged) || !strings.Contains(err.Error(), `"`+named+`"`) {
				t.Errorf("%s: got %v", script, err)
			}
		}
	}
}

func TestAWriteThroughAMappingFailsTheCopy(t *testing.T) {
	from, to := sandbox.Disk(t, "ext4", 16<<20), sandbox.Dir(t)
	shell(t, from, "echo a >f; truncate -s 1M f; echo b >>f")
	file, err := os.OpenFile(from+"/f", os.O_RDWR, 0)
	must(t, err)
	mapped, err := unix.Mmap(int(file.Fd()), 0, 4096, unix.PROT_WRITE, unix.MAP_SHARED)
	must(t, err, file.Close())
	defer func() { must(t, unix.Munmap(mapped)) }()
	mapped[0] = 1
	if err := tree.Copy(afterCopyOf(t, to+"/f", func() { mapped[0] = 2 }), from, to, tree.Options{}); !errors.Is(err, tree.ErrChanged) {
		t.Errorf("got %v", err)
	}
}

func TestWholeSecondTimestampsHideNoChange(t *testing.T) {
	from, to := sandbox.Disk(t, "ext4", 16<<20, "-I", "128"), sandbox.Dir(t)
	shell(t, from, "echo a >f; truncate -s 1M f; echo b >>f")
	ctx := afterCopyOf(t, to+"/f", func() { shell(t, from, "printf X 1<>f") })
	if err := tree.Copy(ctx, from, to, tree.Options{}); !errors.Is(err, tree.ErrChanged) {
		t.Errorf("got %v", err)
	}
}

func TestAChangeJustBeforeTheCopyIsNoFault(t *testing.T) {
	from := sandbox.Dir(t)
	for i := range 30 {
		must(t, os.WriteFile(from+"/f", []byte{byte(i)}, 0o600), tree.Pack(t.Context(), from, io.Discard, tree.Options{}))
	}
}

// swapping keeps exchanging two names until the returned function is called.
func swapping(a, b string) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var swapper sync.WaitGroup
	swapper.Go(func() {
		for ctx.Err() == nil {
			_ = unix.Renameat2(unix.AT_FDCWD, a, unix.AT_FDCWD, b, unix.RENAME_EXCHANGE)
		}
	})
	return func() {
		cancel()
		swapper.Wait()
	}
}

func TestLinksSwappedIntoTheSourceLeadNowhere(t *testing.T) {
	base := sandbox.Dir(t)
	shell(t, base, `mkdir outside from from/dir; echo SECRET >outside/f; echo fine | tee from/dir/f >from/file
		ln -s "$PWD/outside" from/dirlink; ln -s "$PWD/outside/f" from/filelink; mkfifo from/fifo; echo fine >from/plain`)
	defer swapping(base+"/from/dir", base+"/from/dirlink")()
	defer swapping(base+"/from/file", base+"/from/filelink")()
	defer swapping(base+"/from/plain", base+"/from/fifo")() // Opening the FIFO would hang.
	var seen bytes.Buffer
	for range 100 {
		to := sandbox.Dir(t)
		must(t, tree.Copy(t.Context(), base+"/from", to, tree.Options{Fuzzy: true}))
		must(t, tree.Pack(t.Context(), to, &seen, tree.Options{Fuzzy: true}))
		must(t, tree.Pack(t.Context(), base+"/from", &seen, tree.Options{Fuzzy: true}))
	}
	if strings.Contains(seen.String(), "SECRET") || !strings.Contains(seen.String(), "fine") {
		t.Error("the copies hold the file from outside, or none from inside")
	}
}

func TestLinksSwappedIntoTheDestinationLeadNowhere(t *testing.T) {
	bothWays(t, func(t *testing.T, move transfer, from, to string) {
		outside := sandbox.Dir(t)
		shell(t, from, "mkdir dir; for i in $(seq 20); do echo $i >dir/$i; ln dir/$i link$i; done; chmod 777 dir")
		before := treetest.Of(t, outside)
		for i := range 30 {
			to := filepath.Join(to, fmt.Sprint(i))
			must(t, os.Mkdir(to, 0o700), os.Symlink(outside, to+"/trap"))
			stop := swapping(to+"/dir", to+"/trap")
			_ = move(t.Context(), from, to, tree.Options{Fuzzy: true}) // It may fail, but only inside.
			stop()
		}
		before.Expect(t, outside)
	})
}
