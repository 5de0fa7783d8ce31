package cli_test

import (
	"archive/tar"
	"bufio"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
	"github.com/hostpath-csi/hostpath-csi/test/sandbox"
)

// terminal returns a pseudo-terminal, and what it shows.
func terminal(t *testing.T) (tty *os.File, screen *bufio.Reader) {
	t.Helper()
	fd, err := unix.Open("/dev/ptmx", unix.O_RDWR|unix.O_NOCTTY|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		sandbox.Skip(t, "needs a pseudo-terminal: "+err.Error())
	}
	rig.Check(t, unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetInt(fd, unix.TIOCGPTN)
	rig.Check(t, err)
	master := os.NewFile(uintptr(fd), "ptmx")
	rig.Check(t, master.SetReadDeadline(time.Now().Add(time.Minute)))
	tty, err = os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	rig.Check(t, err)
	t.Cleanup(func() { _, _ = tty.Close(), master.Close() })
	return tty, bufio.NewReader(master)
}

func TestArchivesAreKeptOffTheTerminal(t *testing.T) {
	n := startNode(t)
	n.create("notes")
	tty, _ := terminal(t)
	for _, args := range [][]string{{"volume", "export", "notes"}, {"volume", "import", "new"}, {"state", "backup", "-"}} {
		cmd := n.command(args...)
		cmd.Stdin, cmd.Stdout = tty, tty
		if _ = cmd.Run(); cmd.ProcessState.ExitCode() != exitInvalid {
			t.Errorf("%q on a terminal: %v", args, cmd.ProcessState)
		}
	}
}

func TestLongCopyShowsProgressOnATerminal(t *testing.T) {
	n := startNode(t)
	tty, screen := terminal(t)
	cmd := n.command("volume", "import", "slow")
	cmd.Stderr, cmd.Env = tty, append(cmd.Env, "TERM=xterm")
	in, err := cmd.StdinPipe()
	rig.Check(t, err)
	rig.Check(t, cmd.Start())
	data := archive(t, tar.Header{Name: "a", Size: 4 << 20})
	_, err = in.Write(data[:2<<20])
	rig.Check(t, err)
	for shown := ""; !strings.Contains(shown, "Importing: 2.0 MiB"); {
		shown, err = screen.ReadString('\r')
		rig.Check(t, err)
	}
	_, err = in.Write(data[2<<20:])
	rig.Check(t, err)
	rig.Check(t, in.Close())
	rig.Check(t, cmd.Wait())
}
