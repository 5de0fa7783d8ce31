// Package rig runs the real driver binary for tests, and talks to it as an orchestrator or a user would:
// through CSI on its socket, and through its command line.
//
// # Writing a test
//
// Put the test in the folder of test/ that is named for its subject. Each such package hands its TestMain to [Main],
// which builds the driver with its fault points and runs the tests in a sandbox: mount, PID and network namespaces
// of their own. The sandbox fails the run if a mount, a loop device or a process is left behind.
//
//	func TestMain(m *testing.M) { rig.Main(m) }
//
//	func TestDataSurvivesAReboot(t *testing.T) {
//		t.Parallel()
//		sandbox.NeedMounts(t)
//		d := rig.Start(t)
//		v := d.Create(rig.Spec{Name: "db"}).Store("precious")
//		d.Reboot()
//		v.WantStored("precious")
//	}
//
// Run it with "go test ./test/driver -run TestDataSurvivesAReboot". The driver is killed and its files are removed when
// the test ends. A failed test prints the end of the driver's log. Say what the test needs of the machine with
// [sandbox.NeedMounts], [sandbox.NeedRoot] and [sandbox.NeedTools]. They skip the test, or fail it in CI.
//
// A method that returns no error ends the test if it meets one, so call it only from the test's goroutine. A method
// that returns an error leaves it to you: pass it to [Check], or to [WantError] if it is expected.
//
// # One driver
//
// [Start] runs a driver. To change its settings first, call [New], set the fields of the [Driver], and call
// [Driver.Start]. [sandbox.Disk] makes a real filesystem for its data, [Driver.AddPool] adds a pool, and
// [Driver.Plugin] installs a plugin script. [Driver.Create] returns a [Volume], whose methods are the CSI calls.
// [Driver.Run], [Driver.Refusal] and [JSON] use the command line.
//
// # Several drivers
//
// [StartFleet] runs the nodes n1, n2 and so on as one cluster. For nodes that differ, call [NewFleet], then
// [Fleet.Add] for each, then [Fleet.Start]. A volume's calls go to the driver that it was created through,
// and [Volume.On] sends them to another:
//
//	n := rig.StartFleet(t, 2, rig.OnXFS).Nodes
//	spec := rig.Spec{Name: "db", Bytes: 64 * rig.MiB, Params: rig.Params{"plugin": "image", "standbys": "1"}}
//	v := n[0].CreateOn(spec, "n1").Store("precious")
//	v.On(n[1]).WantStored("precious")
//
// # Faults
//
// The driver calls fault.Point around each step that changes the disk. [Driver.Arm] makes it die or fail at such
// a point, [Driver.Hold] pauses it there while the test does something else, and [Driver.Trace] records the points
// that it passes. [sandbox.CutPower] makes a disk lose all that was not synced.
//
// # Waiting
//
// Never sleep. [sandbox.Await] waits up to a minute for a condition, and [sandbox.Poller] takes another limit.
// Behaviour that depends on a long time passing belongs in a test beside its code, with testing/synctest.
//
// # Other programs
//
// The packages below this one run PostgreSQL and pgbench (postgres), a backup repository (restic), csi-sanity (sanity),
// and the commands in the user docs (manual).
package rig
