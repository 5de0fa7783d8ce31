package sandbox

import (
	"os"
	"os/exec"
	"testing"
)

// Skip skips a test for want of a tool or privilege. In CI, which must have them all, it fails.
func Skip(t testing.TB, reason string) {
	t.Helper()
	if os.Getenv("CI") != "" {
		t.Fatalf("CI may not skip this test, but it %s", reason)
	}
	t.Skip(reason)
}

// NeedMounts skips a test that cannot make bind and tmpfs mounts in a namespace of its own.
func NeedMounts(t testing.TB) {
	t.Helper()
	if os.Getenv(stageEnv) != stageTests {
		Skip(t, "needs a mount namespace: run as root, or allow unprivileged user namespaces")
	}
}

// NeedRoot skips a test that needs the real root: for loop devices, device nodes or other owners.
func NeedRoot(t testing.TB) {
	t.Helper()
	NeedMounts(t)
	control, err := os.OpenFile("/dev/loop-control", os.O_RDWR, 0)
	if err != nil {
		Skip(t, "needs root and loop devices: "+err.Error())
	}
	_ = control.Close()
}

// NeedTools skips a test if one of the programs is not installed.
func NeedTools(t testing.TB, names ...string) {
	t.Helper()
	for _, name := range names {
		if _, err := exec.LookPath(name); err != nil {
			Skip(t, "needs the program "+name)
		}
	}
}
