package recovery

import "testing"

func TestWhatARecoveryMakesOfAVolumeThatOnlyABackupKnows(t *testing.T) {
	for name, c := range map[string]struct {
		evidence backupEvidence
		want     standing
	}{
		"nothing is known":                 {backupEvidence{}, unproven},
		"its directory is the same":        {backupEvidence{sameDirectory: true, logSurvived: true}, alive},
		"it has an entry under its ID":     {backupEvidence{underID: true, pathGone: true, logSurvived: true}, alive},
		"a later volume has its directory": {backupEvidence{superseded: true, sameDirectory: true}, deletedSince},
		"gone, and the log would know":     {backupEvidence{pathGone: true, logSurvived: true}, deletedSince},
		"gone, and the log is lost too":    {backupEvidence{pathGone: true}, unproven},
		"something else is at its path":    {backupEvidence{logSurvived: true}, unproven},
	} {
		if got := c.evidence.standing(); got != c.want {
			t.Errorf("%s: got %d, want %d", name, got, c.want)
		}
	}
}
