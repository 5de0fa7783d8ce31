package convert

import (
	"os"
	"os/exec"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

func TestAProcessThatHasTheDirectoryIsWaitedFor(t *testing.T) {
	t.Parallel()
	// Each takes hold of a directory, and returns what writes "late" to its file and lets go.
	for name, hold := range map[string]func(t *testing.T, dir string) func(){
		"open file": func(t *testing.T, dir string) func() {
			file, err := os.OpenFile(dir+"/file", os.O_WRONLY, 0)
			rig.Check(t, err)
			return func() {
				_, err := file.WriteString("late")
				rig.Check(t, err)
				rig.Check(t, file.Close())
			}
		},
		"mapping": func(t *testing.T, dir string) func() {
			file, err := os.OpenFile(dir+"/file", os.O_RDWR, 0)
			rig.Check(t, err)
			mapped, err := unix.Mmap(int(file.Fd()), 0, 4, unix.PROT_WRITE, unix.MAP_SHARED)
			rig.Check(t, err)
			rig.Check(t, file.Close())
			return func() {
				copy(mapped, "late")
				rig.Check(t, unix.Munmap(mapped))
			}
		},
		"working directory": func(t *testing.T, dir string) func() { return shellIn(t, `cd "$0"`, dir) },
		"mount in another namespace": func(t *testing.T, dir string) func() {
			return shellIn(t, `mount --bind "$0" "$1"; cd "$1"`, dir, sandbox.Dir(t))
		},
	} {
		t.Run(name, func(t *testing.T) {
			d := start(t)
			v := d.Create(rig.Spec{Name: "db", Bytes: 16 * mib}).Store("soon")
			letGo := hold(t, v.Path())
			finish := d.Hold("convert.waiting", func() error { return convert(v) })
			letGo()
			rig.Check(t, finish())
			v.WantStored("late")
		})
	}
}

// shellIn runs a script in a mount namespace of its own. The function that it returns has the shell write, and end.
func shellIn(t *testing.T, script string, args ...string) func() {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "unshare", append([]string{"-m", "sh", "-ec", script + "; echo; read text; printf %s $text >file"}, args...)...)
	in, err := cmd.StdinPipe()
	rig.Check(t, err)
	out, err := cmd.StdoutPipe()
	rig.Check(t, err)
	rig.Check(t, cmd.Start())
	_, err = out.Read(make([]byte, 1))
	rig.Check(t, err)
	return func() {
		_, err := in.Write([]byte("late\n"))
		rig.Check(t, err)
		rig.Check(t, cmd.Wait())
	}
}

func TestNothingElseReplacesADirectoryInWhichAProcessWorks(t *testing.T) {
	d := start(t, "--disk", "other="+sandbox.Disk(t, "ext4", rig.GiB))
	v := d.Create(rig.Spec{Name: "db", Bytes: 16 * mib, Params: rig.Params{"disk": "default"}}).Store("soon")
	d.Run("snapshot", "create", "db", "early")
	letGo := shellIn(t, `cd "$0"`, v.Path())
	rig.WantRefusal(t, d, "volume revert db early", 4, "works in")
	awaitStep := d.BeginChange(&adminpb.ChangeHomesRequest{VolumeId: v.ID, Action: adminpb.ChangeHomesRequest_MOVE, Node: d.NodeID, Disk: "other"})
	awaitStep(adminpb.HomesProgress_WAITING)
	letGo()
	awaitStep(adminpb.HomesProgress_DONE)
	v.WantStored("late")
}
