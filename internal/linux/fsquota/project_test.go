package fsquota

import (
	"errors"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/linux/ioctl"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

const mib = 1 << 20

func TestMain(m *testing.M) { sandbox.Main(m) }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func projectOf(t *testing.T, path string) uint32 {
	t.Helper()
	file, err := os.Open(path)
	must(t, err)
	var attrs ioctl.Attributes
	must(t, errors.Join(attrs.Get(file), file.Close()))
	return attrs.Project
}

func setProject(t *testing.T, path string, project uint32) {
	t.Helper()
	file, err := os.Open(path)
	must(t, err)
	must(t, errors.Join(assign(file, project, 0), file.Close()))
}

// rival returns a path in a new directory. Rivals of one name all want the same project.
func rival(t *testing.T, d disk, name string) string {
	t.Helper()
	dir, err := os.MkdirTemp(d.dir.Name(), "")
	must(t, err)
	return filepath.Join(dir, name)
}

func TestProjects(t *testing.T) {
	if !sandbox.InVM() {
		t.Skip("needs a kernel with project quotas: make e2e-vm runs it")
	}
	for _, kind := range sandbox.QuotaKinds() {
		t.Run(kind, func(t *testing.T) {
			d, err := openDisk(sandbox.QuotaDisk(t, kind, 320*mib))
			must(t, err)
			defer d.close()
			t.Run("are unique when creates race", func(t *testing.T) { uniqueInARace(t, d) })
			t.Run("in use are left alone", func(t *testing.T) { othersAreLeftAlone(t, d) })
			t.Run("put on a volume by others are not taken for ours", func(t *testing.T) { foreignProjectIsNotOurs(t, d) })
			t.Run("return with a directory from a backup", func(t *testing.T) { restoredTreeIsCounted(t, d) })
			t.Run("work without quotactl_fd", func(t *testing.T) { worksOnOldKernels(t, d) })
			t.Run("do not nest", func(t *testing.T) {
				path := rival(t, d, "outer")
				must(t, Make(path, mib))
				if _, err := Probe(path); err == nil {
					t.Error("a directory in a project was accepted as a disk")
				}
			})
		})
	}
}

func uniqueInARace(t *testing.T, d disk) {
	var paths []string
	for range 16 {
		paths = append(paths, rival(t, d, "race"))
	}
	var wg sync.WaitGroup
	for i, path := range paths {
		wg.Go(func() {
			if err := Make(path, int64(i+1)*mib); err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	for i, path := range paths {
		if got := Limit(path); got != int64(i+1)*mib {
			t.Errorf("volume %d, of project %d, has the limit %d", i, projectOf(t, path), got)
		}
	}
}

func othersAreLeftAlone(t *testing.T, d disk) {
	first := firstCandidate("taken")
	must(t, d.writeLimit(first, 777*4))
	trashed := rival(t, d, "taken")
	must(t, errors.Join(Make(trashed, mib), Release(trashed)))
	path := rival(t, d, "taken")
	must(t, Make(path, mib))
	if inTrash, got := projectOf(t, trashed), projectOf(t, path); inTrash != first+1 || got != first+2 {
		t.Errorf("got projects %d and %d after %d", inTrash, got, first)
	}
	must(t, Release(path))
	for project, want := range map[uint32]uint64{first: 777 * 4, first + 1: 0, first + 2: 0} {
		if record, err := d.readProject(project); err != nil || record.hardBlocks != want {
			t.Errorf("project %d has %+v, %v", project, record, err)
		}
	}
}

func foreignProjectIsNotOurs(t *testing.T, d disk) {
	victim, path := rival(t, d, "victim"), rival(t, d, "changed")
	must(t, errors.Join(Make(victim, mib), Make(path, mib)))
	setProject(t, path, projectOf(t, victim))
	must(t, errors.Join(Release(path), Raise(path, 8*mib)))
	if Limit(victim) != mib || Limit(path) != 8*mib {
		t.Errorf("the limits are %d and %d", Limit(victim), Limit(path))
	}
}

func restoredTreeIsCounted(t *testing.T, d disk) {
	path, outside := rival(t, d, "restored"), rival(t, d, "outside")
	must(t, errors.Join(os.MkdirAll(path+"/a/b", 0o700), os.WriteFile(outside, nil, 0o600),
		os.Symlink(outside, path+"/link"), unix.Mkfifo(path+"/fifo", 0o600)))
	file, err := os.Create(path + "/a/b/file")
	must(t, err)
	defer func() { _ = file.Close() }()
	must(t, sandbox.Append(file, 3*mib))
	for i := range 2 {
		must(t, Raise(path, 4*mib))
		if usage, err := Measure(path); err != nil || usage.UsedBytes < 3*mib || usage.LimitBytes != 4*mib {
			t.Fatalf("round %d: %+v, %v", i, usage, err)
		}
		if err := sandbox.Append(file, 2*mib); !sandbox.Full(err) {
			t.Errorf("round %d: writing past the size gave %v", i, err)
		}
		must(t, d.writeLimit(projectOf(t, path), 0))
	}
	if projectOf(t, outside) != 0 {
		t.Error("a link was followed")
	}
}

func worksOnOldKernels(t *testing.T, d disk) {
	const noSuchCall = 9999
	quotactlFD = noSuchCall
	defer func() { quotactlFD = unix.SYS_QUOTACTL_FD }()
	path := rival(t, d, "old")
	must(t, Make(path, 2*mib))
	if got := Limit(path); got != 2*mib {
		t.Errorf("the limit is %d", got)
	}
}
