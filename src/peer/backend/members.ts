// What a team's orders need: the version that one names, and the reports that daemons give each other.
export { isResolvedName, offersPick, type ResolvedName } from '../../origin/resolved-name.js'
export type { MemberReport, MemberReports } from '../../team/member-reports.js'
export type { KeptPath, MemberModel, OrderName, OrderReport } from '../../team/wire.js'
