//go:build e2e

package backup

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/rig/restic"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox/treetest"
)

// grow fills a directory with a random tree. It always has ACLs, which XFS shows in a way of its own.
func grow(t *testing.T, dir string, seed uint64) treetest.Survey {
	t.Helper()
	rig.Check(t, os.Mkdir(dir+"/with-acls", 0o750))
	for _, kind := range []string{"access", "default"} {
		rig.Check(t, unix.Setxattr(dir+"/with-acls", "system.posix_acl_"+kind, treetest.ACL(5), 0))
	}
	treetest.Grow(t, dir, seed, true)
	return treetest.Of(t, dir)
}

func wantTree(t *testing.T, v rig.Volume, want treetest.Survey) {
	t.Helper()
	want.Expect(t, v.Mount())
	v.Unmount()
}

func TestRandomTreesComeBackEqualInTheirOwnPluginAndInAnother(t *testing.T) {
	eachPlace(t, func(t *testing.T, r *restic.Repository) {
		disks := []string{"--disk", "ext4=" + sandbox.Disk(t, "ext4", 2*rig.GiB), "--disk", "btrfs=" + sandbox.QuotaDisk(t, "btrfs", 2*rig.GiB)}
		d := newNode(t, r.Prepare(), sandbox.Disk(t, "xfs", 4*rig.GiB), disks...).Start()
		xfs := image("xfs-image", "thin", "true")
		xfs.Filesystem = "xfs"
		specs := []rig.Spec{
			spec("mkdir"), image("shared-image"), spec("quota", "plugin", "quota", "disk", "btrfs"), image("copied-image", "disk", "ext4"),
			spec("executable", "plugin", "by-name"), xfs, spec("device", "plugin", "device"),
		}
		for i := range specs {
			specs[i].Bytes = 300 * mib
		}
		for i, s := range specs {
			v := d.Create(s)
			seed := []uint64{0, 1, 2, 3, 7, 5, 8}[i]
			want := grow(t, v.Mount(), seed)
			t.Logf("%s, with seed %d and %d files", s.Name, seed, len(want))
			b := backUp(t, d, v.ID)
			want.Expect(t, v.Target())
			v.Unmount()
			rig.Check(t, v.Delete())

			for _, restored := range []rig.Volume{restoreAs(t, d, b, s, "again-"+s.Name), d.Create(from(b, specs[(i+1)%len(specs)]))} {
				wantTree(t, restored, want)
				rig.Check(t, restored.Delete())
			}
		}
		wantOnly(t, d, 0)
	})
}

func TestARawImageComesBackEqualAndSparse(t *testing.T) {
	eachPlace(t, func(t *testing.T, r *restic.Repository) {
		d := newNode(t, r.Prepare(), sandbox.Disk(t, "xfs", 4*rig.GiB)).Start()
		for _, s := range []rig.Spec{image("image", "thin", "true"), spec("device", "plugin", "device")} {
			s.Block = true
			v, want := d.Create(s), make([]byte, s.Bytes)
			device, err := os.OpenFile(v.Mount(), os.O_WRONLY, 0)
			rig.Check(t, err)
			for _, at := range []int64{0, 5*mib + 512, s.Bytes - 70_000} {
				_, _ = rand.Read(want[at:][:70_000])
				_, err = device.WriteAt(want[at:][:70_000], at)
				rig.Check(t, err)
			}
			rig.Check(t, errors.Join(device.Sync(), device.Close()))
			b := backUp(t, d, v.ID)
			v.Unmount()

			larger := from(b, image("larger-"+s.Name, "thin", "true"))
			larger.Block, larger.Bytes = true, 2*s.Bytes
			for _, restored := range []rig.Volume{restoreAs(t, d, b, s, "again-"+s.Name), d.Create(larger)} {
				got, err := os.ReadFile(restored.Mount())
				if rig.Check(t, err); !bytes.Equal(got, slices.Concat(want, make([]byte, restored.Bytes-s.Bytes))) {
					t.Errorf("%s differs", restored.Name)
				}
				restored.Unmount()
				if st := (unix.Stat_t{}); unix.Stat(restored.Path(), &st) == nil && st.Blocks*512 > 8*mib {
					t.Errorf("%s takes %d bytes", restored.Name, st.Blocks*512)
				}
			}
			_, err = d.TryCreate(from(b, spec("files")))
			rig.WantError(t, err, codes.InvalidArgument)
			larger.Name, larger.Bytes, larger.Limit = "smaller", s.Bytes/2, s.Bytes/2
			_, err = d.TryCreate(larger)
			rig.WantError(t, err, codes.OutOfRange)
		}
	})
}

func TestASnapshotIsBackedUpAsItWasAlsoOnceItsVolumeIsGone(t *testing.T) {
	d, _ := start(t)
	for _, s := range []rig.Spec{spec("directory"), image("image")} {
		v := d.Create(s).Store("monday")
		monday, err := v.Snapshot(s.Name+"-monday", nil)
		rig.Check(t, err)
		restoreAs(t, d, backUp(t, d, v.Store("tuesday").ID), s, s.Name+"-now").WantStored("tuesday")
		restoreAs(t, d, backUp(t, d, monday), s, s.Name+"-then").WantStored("monday")
		rig.Check(t, v.Delete())
		restoreAs(t, d, backUp(t, d, monday), s, s.Name+"-later").WantStored("monday")
		rig.Check(t, d.DeleteSnapshot(monday))
	}
	wantOnly(t, d, 6)
}

func TestResticAloneGetsOneFileBack(t *testing.T) {
	d, r := start(t)
	b := backUp(t, d, d.Create(image("notes")).Store("the text").ID)
	if out := r.Run("snapshots", "--tag", "kind=data,name=notes"); !strings.Contains(out, b.ResticSnapshot[:8]) {
		t.Errorf("restic lists:\n%s", out)
	}
	if got := r.Run("dump", "--quiet", b.ResticSnapshot, "/data/file"); got != "the text" {
		t.Errorf("got %q", got)
	}
}

func TestNamesAndParametersStayText(t *testing.T) {
	d, r := start(t)
	names := []string{"--tag=x", "a,kind=seal,b", "$(touch pwned) `id`", "per%cent + plus", "ünï/../x", "backup-0123456789abcdef"}
	for _, name := range names {
		s := spec(name)
		if !strings.ContainsAny(name, "-/") { // An executable is not given such names.
			s = spec(name, "plugin", "by-id", "odd", "a,b=c\n"+name)
		}
		v := d.Create(s).Store(name)
		b := backUp(t, d, v.ID)
		rig.Check(t, v.Delete())
		if b.VolumeName != name {
			t.Errorf("%q has become %q", name, b.VolumeName)
		}
		d.Run("backup", "restore", b.ID, "--same-id")
		d.Create(v.Spec).WantStored(name) // The same request again finds the same volume.
	}
	d.Restart()
	for i, b := range list(t, d) {
		if b.VolumeName != names[i] {
			t.Errorf("the repository has %q for %q", b.VolumeName, names[i])
		}
	}
	r.Run("check")
}

func TestABusyVolumeIsBackedUpAsOfOneMomentOrRefused(t *testing.T) {
	d, _ := start(t)
	for _, s := range []rig.Spec{image("image"), spec("directory")} {
		v := d.Create(s)
		// Each round writes one number to all files, in the order of their names.
		paths, stop, stopped := []string{filepath.Join(v.Mount(), "a"), filepath.Join(v.Target(), "z")}, make(chan struct{}), make(chan error)
		round := func(n int) error { return errors.Join(put(paths[0], n), put(paths[1], n)) }
		rig.Check(t, round(0))
		go func() {
			var err error
			for n := 1; err == nil; n++ {
				select {
				case <-stop:
					stopped <- nil
					return
				default:
					err = round(n)
				}
			}
			<-stop
			stopped <- err
		}()
		// The quick copy of a directory may or may not fall between two writes.
		if out, err := d.TryRun("backup", "create", s.Name); err != nil && (s.Name == "image" || !strings.Contains(out, "changed while it was being read")) {
			t.Errorf("%v: %s", err, out)
		}
		close(stop)
		rig.Check(t, <-stopped)
		for _, b := range list(t, d, s.Name) {
			restored := restoreAs(t, d, b, s, "restored-"+s.Name)
			if a, z := get(t, restored.Mount()+"/a"), get(t, restored.Target()+"/z"); a != z && a != z+1 {
				t.Errorf("the backup has %d and %d", a, z)
			}
			restored.Unmount()
		}
	}
}

func put(path string, n int) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	_, err = fmt.Fprintf(file, "%20d", n)
	return errors.Join(err, file.Sync(), file.Close())
}

func get(t *testing.T, path string) (n int) {
	t.Helper()
	text, err := os.ReadFile(path)
	rig.Check(t, err)
	_, err = fmt.Sscan(string(text), &n)
	rig.Check(t, err)
	return n
}

func TestATreeThatResticCannotReadWholeIsNoBackup(t *testing.T) {
	d, r := start(t)
	v := d.Create(spec("deep"))
	treetest.Grow(t, v.Mount(), 1, false) // It has paths that are too long for restic.
	rig.WantRefusal(t, d, "backup create deep", failed, "could not read all of it")
	if got := list(t, d); len(got) != 0 || v.Problems() != "BackupFailed" {
		t.Errorf("got the backups %v and the problems %q", got, v.Problems())
	}
	sandbox.Await(t, "what restic has saved is removed", func() bool { return len(r.Files("snapshots")) == 0 })
}

func TestABorrowedDirectoryComesBackOnlyAsANewVolume(t *testing.T) {
	registered, static := sandbox.Dir(t), sandbox.Dir(t)
	d, _ := start(t, "--allow-path", filepath.Dir(registered), "--static", "fixed="+static)
	d.Create(spec("lent", "path", registered))
	for name, dir := range map[string]string{"lent": registered, "fixed": static} {
		want := grow(t, dir, 7)
		b := backUp(t, d, name)
		wantTree(t, restoreAs(t, d, b, spec(name), "again-"+name), want)
		rig.WantRefusal(t, d, "backup restore --same-id "+b.ID, conflict, "as a new volume")
	}
	wipe(t, d, d.DataDir)
	wantLost(t, d.Start())
}
